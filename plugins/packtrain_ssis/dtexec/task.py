"""The task type `ssis.dtexec`, for an Execute Process task that calls dtexec."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from packtrain import Context
from packtrain.model import Text
from packtrain_tasks.process.task import Process

_REDIRECTION_VARIABLE = "PACKTRAIN_DTEXEC_REDIRECTION"
"""An environment variable, not an argument, because a connection URL may contain a password."""


def get_inherited_redirection() -> dict[str, Any]:
    """Return the connection redirection of the run that started this process, if there is one."""
    inherited = json.loads(os.getenv(_REDIRECTION_VARIABLE, "{}"))
    return {"connections": {}, "translate_sql": False, **inherited}


class Dtexec(Process):
    """Runs `packtrain dtexec` as a separate run, with this run's path mappings and connections."""

    short_form = "arguments"

    command: tuple[Text, ...] = (sys.executable, "-m", "packtrain", "dtexec")

    def build_extra_arguments(self, ctx: Context) -> list[str]:
        """Return the arguments, preceded by a `--map-path` for each mapping of `ctx`."""
        mappings = (ctx.locator.map_paths or {}).items()
        options = [
            f"--map-path={prefix}={ctx.folder / directory}" for prefix, directory in mappings
        ]
        return [*options, *super().build_extra_arguments(ctx)]

    def build_extra_env(self, ctx: Context) -> Mapping[str, str]:
        """Return the environment, including the connection redirection of `ctx`."""
        connections = get_inherited_redirection()["connections"] | ctx.redirection["connections"]
        redirection = json.dumps({**ctx.redirection, "connections": connections})
        return {**super().build_extra_env(ctx), _REDIRECTION_VARIABLE: redirection}
