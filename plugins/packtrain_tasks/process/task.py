"""The `process` task: its settings, and the resolution of its command."""

import errno
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import Field, field_validator

from packtrain import Context, NotFoundError, TaskError, TaskType, system
from packtrain.contracts.network_connection import format_os_error
from packtrain.model import Duration, Text
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.common.settings import OneOrMore
from packtrain_tasks.common.text import Encoding, build_excerpt
from packtrain_tasks.process.output import CaptureSink, LogSink, OutputSink
from packtrain_tasks.process.process_runner import ProcessRunner, split_command_line

_ALL_EXIT_CODES = frozenset(range(256))
_HINTS_BY_ERRNO = frozendict(
    {
        errno.ENOENT: "check its #! line, and that it has no Windows line ends",
        errno.ENOEXEC: "a script must start with a #! line",
    }
)


class Process(TaskType):
    """Runs a program, with no shell, and logs each line that it prints."""

    short_form = "command"

    command: tuple[Text, ...] = Field(min_length=1)
    arguments: Text = ""
    cwd: PathText = "."
    env: Mapping[str, Text] | None = None
    stdin: Text | None = None
    stdout: str | None = None
    stderr: str | None = None
    exit_code: str | None = None
    success_codes: Annotated[tuple[int, ...], OneOrMore] | None = (0,)
    encoding: Encoding = "utf-8"
    grace: Duration = 5.0

    @field_validator("command", mode="before")
    @classmethod
    def _parse_command(cls, command: Any) -> Any:
        if isinstance(command, str) and len(command.split()) > 1:
            raise ValueError("no shell splits a command; write it as a list: [program, argument]")
        return [command] if isinstance(command, str) else command

    @field_validator("success_codes", mode="before")
    @classmethod
    def _parse_success_codes(cls, codes: Any) -> Any:
        return None if codes == "any" else codes

    async def check(self, ctx: Context) -> None:
        if any(map(ctx.is_secret, (*self.command, self.arguments))):
            ctx.log.warning(
                "an argument contains a secret, which other users can read in the process list; "
                "pass it in 'env' or 'stdin'"
            )
        for name in filter(None, (self.stdout, self.stderr, self.exit_code)):
            ctx.variables.check(name)
        await ctx.in_thread(self._find_program, ctx)

    async def run(self, ctx: Context) -> None:
        stdout = self._create_sink(ctx, "stdout", self.stdout)
        stderr = self._create_sink(ctx, "stderr", self.stderr)
        program = await ctx.in_thread(self._find_program, ctx)
        arguments = await ctx.in_thread(self.build_extra_arguments, ctx)
        command = [program, *self.command[1:], *arguments]
        success_codes = _ALL_EXIT_CODES if self.success_codes is None else self.success_codes
        try:
            stdin = self.stdin.encode(self.encoding) if self.stdin else b""
            runner = ProcessRunner(ctx, stdin, success_codes, self.grace)
            status = await runner.run(
                command, ctx.locate(self.cwd), self.build_extra_env(ctx), stdout, stderr
            )
        except (OSError, ValueError) as error:
            reason = _HINTS_BY_ERRNO.get(getattr(error, "errno", 0)) or format_os_error(error)
            raise TaskError(f"cannot start {self.command[0]}: {reason}") from None
        if status not in success_codes:
            raise self._build_exit_error(ctx, status, stdout, stderr)
        for variable, sink in ((self.stdout, stdout), (self.stderr, stderr)):
            if variable and isinstance(sink, CaptureSink):
                ctx.variables[variable] = sink.text
        if self.exit_code:
            ctx.variables[self.exit_code] = status

    def build_extra_arguments(self, ctx: Context) -> list[str]:
        """Return the arguments that follow `command`, with the path mappings of `ctx` applied."""
        return [
            str(ctx.locator.apply_mapping(argument) or argument)
            for argument in split_command_line(self.arguments)
        ]

    def build_extra_env(self, ctx: Context) -> Mapping[str, str]:
        """Return the variables to add to the environment. A subclass may derive some from `ctx`."""
        return self.env or {}

    def _find_program(self, ctx: Context) -> str:
        working_directory = ctx.locate(self.cwd)
        if not working_directory.is_dir():
            raise NotFoundError(f"the directory {working_directory} does not exist")
        name = self.command[0]
        if PureWindowsPath(name).name == name:
            return self._search_path(ctx, name)
        path = ctx.locate(name)
        if not path.is_file():
            raise NotFoundError(f"the program {path} does not exist")
        if not os.access(path, os.X_OK):
            raise TaskError(f"{path} is not executable; run chmod +x on it")
        return str(path)

    def _search_path(self, ctx: Context, name: str) -> str:
        search_path = (self.env or {}).get("PATH")
        for candidate in (name, re.sub(r"(?i)\.exe$", "", name)):
            if executable := shutil.which(candidate, path=search_path):
                return str(Path(executable).absolute())
        message = f"the program '{name}' is not on the PATH"
        if ctx.locate(name).is_file():
            message += f"; write ./{name} for the one in the project"
        raise NotFoundError(message)

    def _create_sink(self, ctx: Context, stream_name: str, variable: str | None) -> OutputSink:
        if variable:
            return CaptureSink(ctx, stream_name, self.encoding)
        return LogSink(ctx, stream_name, self.encoding)

    def _build_exit_error(
        self, ctx: Context, status: int, stdout: OutputSink, stderr: OutputSink
    ) -> TaskError:
        message = f"{self.command[0]} {system.describe_exit(status)}"
        last_line = stderr.last_line
        # Captured stdout may be a secret that is not yet registered for masking.
        if not last_line and not self.stdout:
            last_line = stdout.last_line
        if last_line:
            message += f": {build_excerpt(ctx, last_line)}"
        return TaskError(message)
