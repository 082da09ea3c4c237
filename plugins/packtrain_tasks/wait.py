"""The `wait` task."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic, time_ns
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from packtrain import Context, TaskError, TaskType
from packtrain.model import Duration, Interval
from packtrain.model.signals import SignalName
from packtrain.open_files import is_open_for_writing
from packtrain_tasks.common import paths
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.file.selection import REMOVED_STATES


class _FileStatus(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    """Unlike `mtime_ns`, a copy cannot set it to the time of the original."""


class Wait(TaskType):
    """Waits for a time, for a signal, or until a file exists, is closed and no longer changes."""

    short_form = "duration"

    duration: Duration | None = None
    file: PathText | None = None
    every: Interval = 1.0
    stable_for: Duration = 5.0
    allow_open: bool = False
    signal: SignalName | None = None
    into: str | Mapping[str, str] | None = None
    """The variable for the signal's payload, or the payload's key for each variable."""

    @model_validator(mode="after")
    def _validate_mode(self) -> Self:
        if [self.duration, self.file, self.signal].count(None) != 2:
            raise ValueError("expected a duration, or a 'file' or a 'signal' to wait for")
        if self.signal is None and self.into is not None:
            raise ValueError("'into' requires 'signal'")
        if self.file is None and self.model_fields_set & {"every", "stable_for", "allow_open"}:
            raise ValueError("'every', 'stable_for' and 'allow_open' require 'file'")
        return self

    @classmethod
    def delays_successors(cls, raw_settings: Any) -> bool:
        keys = ("file", "signal")
        if isinstance(raw_settings, dict):
            return any(raw_settings.get(key) is not None for key in keys)
        return any(getattr(raw_settings, key, None) is not None for key in keys)

    async def check(self, ctx: Context) -> None:
        if self.file is not None:
            await ctx.in_thread(_list_matches, ctx.locate(self.file))
        if self.signal is not None:
            await ctx.check_wait()
            for name in [self.into] if isinstance(self.into, str) else self.into or ():
                ctx.variables.check(name)

    async def run(self, ctx: Context) -> None:
        if self.signal is not None:
            self._bind_payload(ctx, await ctx.wait_for_signal(self.signal))
        elif self.file is not None:
            async with ctx.idle():
                await self._wait_for_files(ctx, ctx.locate(self.file))
        else:
            await asyncio.sleep(self.duration or 0)

    def _bind_payload(self, ctx: Context, payload: Mapping[str, Any]) -> None:
        if isinstance(self.into, str):
            ctx.variables[self.into] = payload
            return
        for name, key in (self.into or {}).items():
            if key not in payload:
                raise TaskError(
                    f"the payload of the signal '{self.signal}' has no key '{key}' for the "
                    f"variable {name}; its keys are: {', '.join(payload) or 'none'}"
                )
            ctx.variables[name] = payload[key]

    async def _wait_for_files(self, ctx: Context, pattern: Path) -> None:
        matches = await _find_matches(ctx, pattern)
        polled_at = monotonic()
        changed_at = polled_at - _get_age(matches)
        if not matches:
            ctx.log.info(f"waiting for {pattern}")
        reported_file = None
        while True:
            delay = self.every
            remaining_seconds = self.stable_for - max(polled_at - changed_at, 0)
            if matches and remaining_seconds > 0:
                delay = min(delay, remaining_seconds)
            elif matches:
                if self.allow_open:
                    return
                open_file = await ctx.in_thread(_find_open_file, matches)
                if open_file is None:
                    # A writer may have written and closed a file since the last poll.
                    if await _find_matches(ctx, pattern) == matches:
                        return
                elif open_file != reported_file:
                    reported_file = open_file
                    ctx.log.info(f"waiting for the process that writes {open_file} to close it")
            await asyncio.sleep(delay)
            polled_at = monotonic()
            current_matches = await _find_matches(ctx, pattern)
            if current_matches != matches:
                matches = current_matches
                changed_at = monotonic()


async def _find_matches(ctx: Context, pattern: Path) -> dict[Path, _FileStatus]:
    """Exclude the files that the task's transaction moves or deletes at its commit."""
    matches = await ctx.in_thread(_list_matches, pattern)
    directory = await ctx.in_thread(pattern.parent.resolve)
    states = await ctx.get_file_states({str(directory / file.name): None for file in matches})
    return {
        file: status
        for file, status in matches.items()
        if states.get(str(directory / file.name)) not in REMOVED_STATES
    }


def _list_matches(pattern: Path) -> dict[Path, _FileStatus]:
    matches = {}
    with paths.translate_os_errors(f"search for {pattern}"):
        for file in paths.expand_pattern(pattern):
            with suppress(FileNotFoundError):
                status = file.stat()
                matches[file] = _FileStatus(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return matches


def _get_age(matches: dict[Path, _FileStatus]) -> float:
    """Return the seconds since any of `matches` changed, or 0 if that is in the future."""
    timestamps = [max(status.mtime_ns, status.ctime_ns) for status in matches.values()]
    now = time_ns()
    return max(now - max(timestamps, default=now), 0) / 1e9


def _find_open_file(files: Iterable[Path]) -> Path | None:
    """Return the first of `files` that a process has open for writing."""
    for file in files:
        with suppress(FileNotFoundError):
            if is_open_for_writing(file, include_current_process=True):
                return file
    return None
