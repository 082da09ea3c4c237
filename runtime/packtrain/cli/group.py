"""The command group: imports a command on demand, and converts expected errors to exit codes."""

import gc
from asyncio import CancelledError
from importlib import import_module
from typing import Any

import click

from packtrain.cli import output, signals
from packtrain.errors import DefinitionError, PacktrainError, format_unknown_name
from packtrain.loading import Plugins

# The module in `subcommands` that defines each built-in command, as a function of the same name.
# Only the invoked command's module is imported, which keeps the cold start short.
_MODULES_BY_COMMAND = {
    "init": "init",
    "run": "run",
    "validate": "validate",
    "resume": "run",
    "runs": "history",
    "show": "history",
    "logs": "history",
    "cancel": "history",
    "abandon": "history",
    "signal": "signals",
    "approve": "signals",
    "reject": "signals",
    "waits": "signals",
    "checkpoint": "checkpoint",
    "protect": "protect",
    "jobs": "jobs",
    "pause": "jobs",
    "unpause": "jobs",
    "schedule": "schedules",
    "backfill": "schedules",
    "skips": "schedules",
    "notify": "notifications",
    "outbox": "notifications",
    "mute": "notifications",
    "subscriptions": "subscriptions",
    "deploy": "catalog",
    "undeploy": "catalog",
    "versions": "catalog",
    "rollback": "catalog",
    "serve": "serve",
    "graph": "graph",
    "plugins": "plugins",
    "schema": "plugins",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES_BY_COMMAND, *Plugins().commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in _MODULES_BY_COMMAND:
            module = import_module(f"packtrain.cli.subcommands.{_MODULES_BY_COMMAND[cmd_name]}")
            command = getattr(module, cmd_name)
        elif cmd_name in (plugin_commands := Plugins().commands):
            try:
                command = plugin_commands[cmd_name]
            except PacktrainError as error:
                output.print_error(f"warning: {error}")
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name = args[0]
        if name not in _MODULES_BY_COMMAND:
            valid_names = self.list_commands(ctx)
            if name not in valid_names:
                ctx.fail(format_unknown_name("command", name, valid_names))
        resolved = super().resolve_command(ctx, args)
        if not gc.isenabled():  # only `main` disables it, so a host's heap is not frozen
            gc.freeze()
            gc.enable()
        signals.restore_default_handler()
        return resolved

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DefinitionError as error:
            for problem in error.problems:
                output.print_error(output.format_problem(problem))
        except PacktrainError as error:
            output.print_error(f"error: {error}")
        except KeyboardInterrupt, CancelledError:
            output.print_error("cancelled")
            raise click.exceptions.Exit(signals.EXIT_CANCELLED) from None
        raise click.exceptions.Exit(output.EXIT_REJECTED)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="packtrain")
def commands() -> None:
    """Run SSIS-style packages."""
