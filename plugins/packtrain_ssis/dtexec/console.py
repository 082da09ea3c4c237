"""Prints a run in dtexec's format, which wrapper scripts parse."""

import getpass
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from packtrain import Result, events
from packtrain.cli import output
from packtrain.cli.rendering.line_renderer import LineRenderer, format_row_counts
from packtrain_ssis.dtexec.arguments import UsageError

_RESULT_CODES = {"succeeded": "SUCCESS (0)", "cancelled": "CANCELED (3)"}
_EVENT_LETTERS = {"Error": "E", "Warning": "W", "Info": "I", "Progress": "P"}
_LEVELS = {"error": "Error", "warning": "Warning", "info": "Info"}
_EVENT_NAMES = {
    "Error": "OnError",
    "Warning": "OnWarning",
    "Info": "OnInformation",
    "Progress": "OnProgress",
}
_UNSPECIFIED_ERROR = "0x80004005"


@dataclass
class Reporting:
    """The output that `/Reporting`, `/ConsoleLog`, `/Sum` and `/VLog` select."""

    letters: str = "EWP"
    excluded_events: set[str] = field(default_factory=set)
    columns: str | None = None
    """The column letters of `/ConsoleLog`. If None, no log entries are printed."""
    included: set[str] = field(default_factory=set)
    excluded: set[str] = field(default_factory=set)
    shows_counts: bool = False
    file: Path | None = None

    def set_events(self, value: str) -> None:
        """Apply `value`, the argument of `/Reporting`."""
        letters, *names = value.upper().split(";")
        if not re.fullmatch("N|V|[EWICDP]+", letters):
            raise UsageError("/Reporting takes N, V, or some of E, W, I, C, D and P")
        self.letters = "EWIP" if letters == "V" else letters
        self.excluded_events = set(names)

    def set_console_log(self, value: str) -> None:
        """Apply `value`, the arguments of `/ConsoleLog` joined by semicolons."""
        match = re.fullmatch(r"([NCOSGXMT]*);*(?:(?:^|(?<=;))([IE]);(.*))?", value.upper())
        if not match:
            raise UsageError("/ConsoleLog takes some of NCOSGXMT, then I or E with names")
        self.columns = match[1] or self.columns or "NCOSGXMT"
        if match[2]:
            names = self.included if match[2] == "I" else self.excluded
            names.update(match[3].split(";"))


class Console(LineRenderer):
    """Renders the events of a run as dtexec does, filtered by `reporting`."""

    def __init__(self, reporting: Reporting) -> None:
        super().__init__()
        self._reporting = reporting
        self._started = datetime.now()

    def show(self, event: events.Event) -> None:
        """Print the messages for `event`."""
        for kind, text in self._get_messages(event):
            self.report(kind, event.path, text, event.run)

    def _get_messages(self, event: events.Event) -> Iterator[tuple[str, str]]:
        """Yield the kind and text of each dtexec message for `event`."""
        match event:
            case events.Log() if event.level in _LEVELS:
                yield _LEVELS[event.level], event.message
            case events.ValidationFinished():
                yield from ((_LEVELS[problem.severity], str(problem)) for problem in event.problems)
            case events.TaskFinished() | events.RunFinished():
                if event.error and event.error.path == event.path:
                    yield "Error", event.error.message
                counts = self._counts.pop(event.path, None)
                if counts and self._reporting.shows_counts:
                    self.buffer_line(f"{event.path}: {format_row_counts(counts)}")
                is_reported = getattr(event, "kind", "") not in ("pass", "child")
                if event.status == "succeeded" and is_reported:
                    yield "Progress", "Executing: 100% complete"

    def report(self, kind: str, path: str, text: str, run: str = "") -> None:
        """Print `text` as a message of `kind`, such as `Error`, from the task `path` of `run`."""
        reporting = self._reporting
        source = path.rpartition("/")[2]
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"[:-4]
        if kind == "Progress":
            lines = [f"Source: {source}", text]
        else:
            code = _UNSPECIFIED_ERROR if kind == "Error" else "0x00000000"
            lines = [f"Code: {code}", f"Source: {source}", f"Description: {text}"]
        block = _format_block(kind, now, lines)
        if reporting.file:
            with reporting.file.open("a", encoding="utf-8") as log:
                log.write(output.escape_for_terminal(block) + "\n")
        name = _EVENT_NAMES[kind]
        if (
            _EVENT_LETTERS[kind] in reporting.letters
            and name.upper() not in reporting.excluded_events
        ):
            self.print_line(block)
        if reporting.columns and self._is_logged({source.upper(), name.upper()}):
            columns = {
                "N": f"Name: {name}",
                "C": f"Computer: {socket.gethostname()}",
                "O": f"Operator: {getpass.getuser()}",
                "S": f"Source Name: {source}",
                "G": f"Source GUID: {path}",
                "X": f"Execution GUID: {run}",
                "M": f"Message: {text}",
                "T": f"Start Time: {now}\n     End Time: {now}",
            }
            lines = [line for letter, line in columns.items() if letter in reporting.columns]
            self.print_line(_format_block("Log", "", lines))

    def _is_logged(self, names: set[str]) -> bool:
        included = self._reporting.included
        excluded = self._reporting.excluded
        return bool(names & included or not included) and not names & excluded

    def print_result(self, result: Result, resume: str | None) -> None:
        """Print the summary of `result`, and the `resume` command if the run did not succeed."""
        self.print_summary(result.status)
        if resume and result.status != "succeeded":
            self.print_line(f"Resume: {resume}")

    def print_summary(self, status: str | None, operation: str = "execution") -> None:
        """Print the result code of `operation` for `status`, if there is one, and the timings."""
        self.flush()
        finished = datetime.now()
        if status:
            result_code = _RESULT_CODES.get(status, "FAILURE (1)")
            self.print_line(f"DTExec: The package {operation} returned DTSER_{result_code}.")
        self.print_line(f"Started:  {self._started:%H:%M:%S}\nFinished: {finished:%H:%M:%S}")
        self.print_line(f"Elapsed:  {(finished - self._started).total_seconds():.3f} seconds")


def _format_block(kind: str, time: str, lines: list[str]) -> str:
    # Indent every line, so that a message cannot be mistaken for dtexec's status output.
    indented_lines = ("   " + line.replace("\n", "\n   ") for line in lines)
    return "\n".join([f"{kind}: {time}".rstrip(), *indented_lines, f"End {kind}"])
