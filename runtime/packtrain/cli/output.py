"""Printing, formatting and exit codes that all commands share."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO, cast

from packtrain.errors import Problem
lazy from packtrain.events import to_json_value

EXIT_FAILED = 1
"""The exit code for a run that failed, or a definition that is not valid."""

EXIT_REJECTED = 2
"""The exit code for a command that was rejected before anything ran."""

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOR_SEQUENCE = re.compile(r"\x1b\[[0-9;]*m")
_MAX_PATH_SEGMENTS = 16


def escape_for_terminal(text: str) -> str:
    """Remove colors from `text` and escape control characters, so it cannot control a terminal."""
    uncolored_text = _COLOR_SEQUENCE.sub("", text)
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], uncolored_text)


def print_line(text: str, stream: TextIO | None = None) -> None:
    """Write `text`, escaped, and a newline to `stream`, by default standard output."""
    stream = stream or sys.stdout
    # Events are masked already, and masking the formatted text could corrupt JSON or a run's id.
    stream = cast(TextIO, getattr(stream, "unmasked", stream))
    encoding = stream.encoding or "utf-8"
    stream.write(
        escape_for_terminal(text).encode(encoding, "backslashreplace").decode(encoding) + "\n"
    )
    stream.flush()


def print_error(text: str) -> None:
    """Write `text`, escaped, and a newline to standard error."""
    print_line(text, sys.stderr)


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON."""
    print_line(json.dumps(value))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` in left-aligned columns under `titles`."""
    table = [titles, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print_line("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())


def print_records[T: Any](
    records: Sequence[T],
    as_json: bool,
    titles: Sequence[str],
    format_row: Callable[[T], Sequence[object]],
) -> None:
    """Print the dataclass instances `records` as JSON, or as a table of `format_row(record)`."""
    if as_json:
        print_json(to_json_value([asdict(record) for record in records]))
        return
    rows = []
    for record in records:
        rows.append(["" if cell is None else str(cell) for cell in format_row(record)])
    print_table(titles, rows)


def format_env_suffix(env: str | None) -> str:
    """Return the clause that ends a sentence about a version deployed with `env`."""
    return f", for the environment {env}" if env else ""


def format_time(time: datetime) -> str:
    """Return `time` in the local time zone, to the second."""
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def format_problem(problem: Problem) -> str:
    """Return `problem` with its severity, and its file relative to the working directory."""
    file = problem.file
    if file and Path(file).is_relative_to(Path.cwd()):
        file = str(Path(file).relative_to(Path.cwd()))
    return f"{problem.severity}: {replace(problem, file=file, path=shorten_path(problem.path))}"


def shorten_path(path: str) -> str:
    """Omit the middle of a long task `path`. In a recursive package it can have 1,000 segments."""
    segments = path.split("/")
    if len(segments) <= _MAX_PATH_SEGMENTS:
        return path
    return "/".join([*segments[:4], f"({len(segments) - 8} more)", *segments[-4:]])


def format_duration(seconds: float) -> str:
    """Return `seconds` as, for example, `20ms`, `1.5s`, `2m05s` or `1h30m`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{remaining_seconds:02}s"
    return f"{minutes // 60}h{minutes % 60:02}m"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which gets an `s` unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
