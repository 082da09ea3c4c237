"""Renders a run's events as lines of text or of JSON."""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from packtrain import events
from packtrain.cli import output
from packtrain.contracts import Subscriber
from packtrain.runtime import Result

_INNER_SCOPE_KINDS = ("pass", "handler", "child")


def format_row_counts(counts: Mapping[str, int]) -> str:
    """Return `counts`, the rows by flow step, on one line."""
    return ", ".join(f"{step} {row_count:,}" for step, row_count in counts.items())


def format_messages(event: events.Event) -> Iterator[str]:
    """Yield the log, validation and retry messages of `event`, which a task tree does not show."""
    match event:
        case events.Log(level="info" | "warning" | "error"):
            yield _format_log(event)
        case events.ValidationFinished():
            yield from map(output.format_problem, event.problems)
        case events.TaskRetrying():
            cause = f": {event.error.message}" if event.error else ""
            yield (
                f"{output.shorten_path(event.path)}: attempt {event.attempt} failed, "
                f"trying again in {output.format_duration(event.wait)}{cause}"
            )


def format_failure(failure: events.Failure | None) -> Iterator[str]:
    """Yield the traceback, task path and message of `failure`, if there is one."""
    if failure:
        if failure.traceback:
            yield failure.traceback.rstrip()
        yield f"Failed: {output.shorten_path(failure.path)}"
        yield f"Cause: {failure.message}"


def format_status(status: str) -> str:
    """Return `status` with spaces instead of underscores."""
    return status.replace("_", " ")


def _format_log(event: events.Log) -> str:
    level = "" if event.level == "info" else f"{event.level}: "
    fields = "".join(f" {key}={value}" for key, value in event.fields.items() if key != "stream")
    return f"{output.shorten_path(event.path)}: {level}{event.message}{fields}"


class LineRenderer(Subscriber):
    """Prints timestamped lines for a run's events, including debug logs if `debug` is True.

    Other renderers subclass it, and override `show` and `print_result`.
    """

    deadline = 1e9  # a pager can block standard output indefinitely

    def __init__(self, *, debug: bool = False) -> None:
        super().__init__()
        self._debug = debug
        self._pending_lines: list[str] = []
        self._counts: dict[str, Mapping[str, int]] = {}
        self._statuses_by_path: dict[str, str] = {}

    @contextmanager
    def render_run(self) -> Iterator[None]:
        """Enclose one run. All of its output is written when the context exits."""
        try:
            yield
        finally:
            self.flush()

    async def handle(self, event: events.Event) -> None:
        if isinstance(event, events.Progress):
            self._counts[event.path] = event.counts
        elif isinstance(event, events.TaskFinished) and event.kind not in _INNER_SCOPE_KINDS:
            if event.status == "restored":
                # A retry of its container restores a task that succeeded in this same run.
                self._statuses_by_path.setdefault(event.path, event.status)
            else:
                self._statuses_by_path[event.path] = event.status
        self.show(event)

    def show(self, event: events.Event) -> None:
        """Display `event`."""
        timestamp = time.strftime("%H:%M:%S", time.localtime(event.time.timestamp()))
        for line in self._format_event(event):
            self.buffer_line(f"{timestamp} {line}")

    def buffer_line(self, line: str) -> None:
        """Buffer `line` until the next event-loop iteration, so that a burst is one write."""
        if not self._pending_lines:
            asyncio.get_running_loop().call_soon(self.flush)
        self._pending_lines.append(line)

    def flush(self) -> None:
        """Print the buffered lines."""
        if self._pending_lines:
            text = "\n".join(self._pending_lines)
            self._pending_lines = []
            self.print_line(text)

    def print_line(self, text: str) -> None:
        """Print `text` now. After a write error, all further output is discarded."""
        try:
            output.print_line(text)
        except OSError:  # a closed pipe or a full disk must not fail the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def print_result(self, result: Result, resume_command: str | None) -> None:
        """Print the summary of `result`, with `resume_command` unless it succeeded."""
        summary = f"Run {result.id} {result.status} in {output.format_duration(result.duration)}"
        if task_counts := Counter(self._statuses_by_path.values()):
            parts = (f"{count:,} {format_status(status)}" for status, count in task_counts.items())
            summary += f" (tasks: {', '.join(parts)})"
        self.print_line(f"\n{summary}")
        for line in format_failure(result.error):
            self.print_line(line)
        if resume_command and result.status != "succeeded":
            self.print_line(f"Resume: {resume_command}")
        self._statuses_by_path.clear()

    def _format_event(self, event: events.Event) -> Iterator[str]:
        yield from format_messages(event)
        path = output.shorten_path(event.path)
        match event:
            case events.Log(level="debug") if self._debug:
                yield _format_log(event)
            case events.RunStarted():
                verb = "started" if event.attempt == 1 else "resumed"
                yield f"{path}: run {event.run} {verb}"
            case events.RunQueued():
                yield f"{path}: run {event.run} queued"
            case events.RunStatusChanged():
                yield f"{path}: run {event.run} is {event.status}"
            case events.TaskStarted() if event.kind not in _INNER_SCOPE_KINDS:
                yield f"{path}: started"
            case events.TaskFinished() if event.kind not in _INNER_SCOPE_KINDS:
                line = f"{path}: {format_status(event.status)}"
                if event.status in ("succeeded", "failed", "cancelled"):
                    line += f" in {output.format_duration(event.duration)}"
                if counts := self._counts.pop(event.path, None):
                    line += f" ({format_row_counts(counts)})"
                if event.error and event.error.path == event.path:
                    line += f": {event.error.message}"
                yield line


class JsonRenderer(LineRenderer):
    """Prints each event as one line of JSON."""

    def show(self, event: events.Event) -> None:
        self.buffer_line(json.dumps(event.as_dict()))

    def print_result(self, result: Result, resume_command: str | None) -> None:
        """Print nothing, since the `run_finished` event has the result."""
