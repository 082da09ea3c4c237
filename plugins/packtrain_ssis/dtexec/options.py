"""Validates dtexec's options and converts them to overrides, parameters and output settings."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packtrain_ssis.dtexec.arguments import Option, UsageError, split_pair, unquote
from packtrain_ssis.dtexec.console import Reporting
from packtrain_ssis.project import Override

_SOURCE_OPTIONS = ("file", "sql", "dts", "isserver", "project")
_STORED_OPTIONS = (
    *_SOURCE_OPTIONS,
    "package",
    "server",
    "user",
    "password",
    "verifybuild",
    "verifypackageid",
    "verifyversionid",
)
NO_CHECKPOINTS = (
    Override(r"\Package.SaveCheckpoints", "False"),
    Override(r"\Package.CheckpointUsage", "0"),
)
_CONNECTION_KEYS = {
    "ConnectionString": "connection_string",
    "ServerName": "server",
    "InitialCatalog": "database",
    "UserName": "user",
}
_RESTART_MODES = {"deny": "0", "ifpossible": "1", "force": "2"}
_UNSUPPORTED_OPTIONS = {
    "verifysigned": "/VerifySigned needs Windows' certificate store",
    "dump": "/Dump writes Windows debug dumps",
    "dumponerror": "/DumpOnError writes Windows debug dumps",
    "envreference": "/EnvReference names an environment of an SSIS catalog; deploy with --env",
}
_IGNORED_OPTIONS = {
    "decrypt": "/Decrypt opens nothing here; supply encrypted values in environment variables",
    "logger": "/Logger adds no provider; packtrain logs shows the run's log",
}


@dataclass
class DtexecOptions:
    """The parsed dtexec command line.

    `locate` resolves a path argument. `values` contains the options in `_STORED_OPTIONS`, by name.
    `parameters` and `connections` come from `/Parameter`, and apply only with `/ISServer`.
    """

    locate: Callable[[str], Path]
    values: dict[str, str] = field(default_factory=dict)
    overrides: list[Override] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    connections: dict[str, dict[str, str]] = field(default_factory=dict)
    reporting: Reporting = field(default_factory=Reporting)
    warnings: list[str] = field(default_factory=list)
    validate_only: bool = False
    warn_as_error: bool = False

    @classmethod
    def parse(cls, options: Iterable[Option], locate: Callable[[str], Path]) -> DtexecOptions:
        """Apply `options` in order. Raise `UsageError` for an invalid value or combination."""
        result = cls(locate)
        for name, values in options:
            result._apply_option(name, values)
        sources = [name for name in _SOURCE_OPTIONS if name in result.values]
        if len(sources) != 1:
            raise UsageError("give one of /File, /SQL, /DTS, /ISServer, or /Project with /Package")
        if ("project" in sources) != ("package" in result.values):
            raise UsageError("/Project and /Package go together")
        if (result.parameters or result.connections) and "isserver" not in sources:
            raise UsageError(
                r"/Parameter needs /ISServer; use /Set \Package.Variables[$Package::Name];value"
            )
        if "isserver" in sources and any(name.startswith("verify") for name in result.values):
            raise UsageError("a deployed package keeps no build or id for /Verify... to check")
        return result

    def _apply_option(self, name: str, values: tuple[str, ...]) -> None:
        value = unquote(values[0]) if values else ""
        match name:
            case _ if name in _STORED_OPTIONS:
                self.values[name] = value
            case _ if name in _UNSUPPORTED_OPTIONS:
                raise UsageError(f"{_UNSUPPORTED_OPTIONS[name]}, so it is not supported")
            case _ if name in _IGNORED_OPTIONS:
                self.warnings.append(_IGNORED_OPTIONS[name])
            case "set":
                self.overrides.append(Override(*split_pair("Set", values[0])))
            case "connection":
                for argument in values:
                    manager, text = split_pair("Connection", argument)
                    self._add_override(f"Connections[{manager}].Properties[ConnectionString]", text)
            case "configfile":
                self.overrides.append(Override(None, str(self.locate(value).absolute())))
            case "parameter":
                self._apply_parameter(*split_pair("Parameter", values[0]))
            case "checkfile":
                self._add_override(
                    "CheckpointFileName", value and str(self.locate(value).absolute())
                )
            case "checkpointing":
                saves_checkpoints = _parse_choice(
                    "CheckPointing", value or "on", {"on": "True", "off": "False"}
                )
                self._add_override("SaveCheckpoints", saves_checkpoints)
                self._add_override("CheckpointUsage", "2" if saves_checkpoints == "True" else "0")
            case "restart":
                self._add_override(
                    "CheckpointUsage", _parse_choice("Restart", value or "force", _RESTART_MODES)
                )
            case "maxconcurrent":
                if not re.fullmatch(r"-1|[0-9]{1,9}", value):
                    raise UsageError("/MaxConcurrent takes a number, or -1")
                self._add_override("MaxConcurrentExecutables", value)
            case "validate":
                self.validate_only = True
            case "warnaserror":
                self.warn_as_error = True
            case "reporting":
                self.reporting.set_events(value)
            case "consolelog":
                self.reporting.set_console_log(";".join(map(unquote, values)))
            case "sum":
                self.reporting.shows_counts = True
            case "vlog":
                self.reporting.file = self.locate(value or "dtexec.log")
            case "help" | "?":
                raise UsageError("/Help belongs on the command line, not in a command file")

    def _apply_parameter(self, typed_name: str, value: str) -> None:
        name = re.sub(r"\(\w+\)$", "", typed_name)
        if match := re.fullmatch(rf"(?:\$\w+::)?CM\.(.+)\.({'|'.join(_CONNECTION_KEYS)})", name):
            self.connections.setdefault(match[1], {})[_CONNECTION_KEYS[match[2]]] = value
        elif not name.startswith("$ServerOption::"):  # Every run is synchronous.
            self.parameters[name] = value

    def _add_override(self, name: str, value: str) -> None:
        self.overrides.append(Override(rf"\Package.{name}", value))


def _parse_choice(option: str, value: str, choices: Mapping[str, str]) -> str:
    if value.casefold() not in choices:
        raise UsageError(f"/{option} takes {' or '.join(choices)}")
    return choices[value.casefold()]
