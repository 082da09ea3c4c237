"""The report of one attempt of a run, built from the events that the journal has so far."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from math import inf
from typing import Any, NamedTuple

import anyio
from anyio.lowlevel import checkpoint

from packtrain import events
from packtrain.daemon.report.definition_tree import DefinitionNode, DefinitionTree
from packtrain.daemon.report.timeline import Span, Timeline
from packtrain.engine import TaskRecord
from packtrain.engine.ledger.run_ledger import FILES_KEY
from packtrain.errors import Problem, RefusedError
from packtrain.events import to_json_value
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.runs.run_view import RunView
from packtrain.state.journal.queries import IN_PROGRESS_STATUSES, RunSummary

_TASKS_PER_CHECKPOINT = 2_000
_DECIMAL_DIGITS = 4


class _TaskEntry(NamedTuple):
    """A task to report. It has a `record` if it was reached, and a `node` if it is defined."""

    name: str
    record: TaskRecord | None
    node: DefinitionNode | None
    parent_index: int | None
    parent_status: str


class ReportBuilder:
    """Builds the reports of attempt number `attempt` of one run in the state file of `launcher`.

    Each report reads only the events that were stored since the previous one.
    """

    def __init__(self, launcher: RunLauncher, attempt: int) -> None:
        self._launcher = launcher
        self._attempt_number = attempt
        self._view = RunView()
        self._journal_position = 0
        self._attempts: list[dict[str, Any]] = []
        self._problems: list[Problem] = []
        self._paths_marked_done: set[str] = set()
        self._is_attempt_over = False
        """True if further events belong to a later attempt."""
        self._lock = anyio.Lock()

    async def build_report(
        self, run: RunSummary, previous_stamp: str | None = None
    ) -> dict[str, Any] | None:
        """Return the JSON-compatible report of `run`, or None if its stamp is `previous_stamp`.

        Raises `RefusedError` if `run` has no such attempt.
        """
        async with self._lock:
            await self._read_new_events(run)
            # `run` was read before the events, so it can change even when they no longer do.
            stamp = f"{self._attempt_number}-{self._journal_position}-{run.attempt}-{run.status}"
            if stamp == previous_stamp:
                return None
            self._view.status = self._get_attempt_status(run)
            return {
                "stamp": stamp,
                "run": to_json_value(asdict(run)),
                "attempt": self._attempt_number,
                "attempts": to_json_value(self._attempts),
                "length": self._timeline.duration,
                "parameters": self._view.parameters,
                "problems": to_json_value(self._problems),
                "tasks": [task async for task in self._describe_tasks()],
            }

    async def _read_new_events(self, run: RunSummary) -> None:
        history = self._launcher.require_repository().history
        entries = history.read_entries(run.id, self._journal_position, excluded_events=["log"])
        async for position, event in entries:
            self._journal_position = position
            if not self._attempts and not isinstance(event, events.RunStarted):
                continue  # the run was queued
            self._update_attempts(event)
            if not self._is_attempt_over:
                self._apply_event(event)
        if not self._attempts:
            cause = f": {run.error.message}" if run.error else ""
            raise RefusedError(
                f"run {run.id} has not started, and its status is {run.status}{cause}"
            )
        last_attempt = self._attempts[-1]
        is_current = last_attempt["number"] == run.attempt and not last_attempt["finished"]
        if is_current and not run.finished:
            last_attempt["status"] = run.status

    def _get_attempt_status(self, run: RunSummary) -> Any:
        for attempt in self._attempts:
            if attempt["number"] == self._attempt_number:
                return attempt["status"]
        raise RefusedError(f"run {run.id} has no attempt {self._attempt_number}")

    def _apply_event(self, event: events.Event) -> None:
        self._view.apply(event)
        match event:
            case events.RunStarted():
                self._definitions = DefinitionTree(self._launcher, event)
                self._timeline = Timeline(self._view.ledger, event)
                self._problems = []
            case events.ValidationFinished():
                self._problems += event.problems
            case events.Overruled(done=True):
                self._paths_marked_done.add(event.path)
            case events.TaskStarted():
                self._paths_marked_done.discard(event.path)
            case events.RunFinished():
                self._is_attempt_over = self._is_reading_requested_attempt
        if not isinstance(event, events.Bookkeeping):
            self._timeline.apply_event(event)

    @property
    def _is_reading_requested_attempt(self) -> bool:
        return bool(self._attempts) and self._attempts[-1]["number"] == self._attempt_number

    def _update_attempts(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._append_attempt(event)
            case events.Overruled() if self._is_reading_requested_attempt:
                self._is_attempt_over = True  # it is stored just before the attempt it applies to
            case events.RunStatusChanged():
                self._attempts[-1]["status"] = event.status
            case events.RunFinished(status="abandoned"):  # it follows the end of the attempt
                self._attempts[-1]["status"] = event.status
            case events.RunFinished():
                self._attempts[-1].update(
                    status=event.status, finished=event.time, error=event.error
                )

    def _append_attempt(self, started: events.RunStarted) -> None:
        if started.attempt > self._attempt_number:
            self._is_attempt_over = True
        if self._attempts:
            previous_attempt = self._attempts[-1]
            previous_attempt["until"] = self._journal_position - 1
            if not previous_attempt["finished"] and previous_attempt["status"] != "waiting":
                previous_attempt["status"] = "interrupted"
        self._attempts.append(
            {
                "number": started.attempt,
                "status": "running",
                "version": started.request.get("version"),
                "started": started.time,
                "finished": None,
            }
        )

    async def _describe_tasks(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the tasks in pre-order, from the root package. `parent` is an index into them."""
        root = self._view.ledger.records[self._view.root_path]
        critical_paths = self._timeline.find_critical_path(root)
        stack = [_TaskEntry(root.name, root, await self._definitions.load_root(), None, "running")]
        index = 0
        while stack:
            entry = stack.pop()
            task = await self._describe_task(entry, critical_paths)
            yield task
            stack.extend(reversed(await self._list_children(entry, index, task["status"])))
            index += 1
            if index % _TASKS_PER_CHECKPOINT == 0:
                await checkpoint()

    async def _describe_task(self, entry: _TaskEntry, critical_paths: set[str]) -> dict[str, Any]:
        record = entry.record
        optional_fields = {
            "kind": (record and record.kind) or (entry.node and entry.node.kind),
            "critical": record and record.path in critical_paths,
            **await self._definitions.describe_task(entry.node, record),
        }
        if record:
            optional_fields |= self._describe_outcome(record)
        return {
            "name": entry.name,
            "parent": entry.parent_index,
            "status": self._get_task_status(record, entry.parent_status),
            **{key: value for key, value in optional_fields.items() if value},
        }

    async def _list_children(self, parent: _TaskEntry, index: int, status: str) -> list[_TaskEntry]:
        """Return the children of `parent`, which has `index` and `status` in the report."""
        records = {}
        if parent.record:
            records = {child.name: child for child in parent.record.children.values()}
        nodes = {}
        if parent.node:
            nodes = await self._definitions.load_children(parent.node, records)
        names = list(nodes | records)
        if status == "succeeded":
            # A child that did not end belongs to an earlier or later version of the definition.
            end_times = self._timeline.end_times
            names = [name for name in names if name in records and records[name].path in end_times]
        return [
            _TaskEntry(name, records.get(name), nodes.get(name), index, status) for name in names
        ]

    def _get_task_status(self, record: TaskRecord | None, parent_status: str) -> str:
        timeline = self._timeline
        status = self._view.get_status(record) if record else "not_run"
        if record is None or status in ("not_run", "cancelled"):
            has_ended = record and record.path in timeline.end_times
            if parent_status in (*IN_PROGRESS_STATUSES, "pending", "retrying") and not has_ended:
                return "pending"
            return status
        succeeded_earlier = record.status == "succeeded" and record.path not in timeline.timings
        if status == "restored" and not succeeded_earlier:
            return record.status or status
        if status == "running" and timeline.timings[record.path].end != inf:
            return "retrying"
        return status

    def _describe_outcome(self, record: TaskRecord) -> dict[str, Any]:
        outcome: dict[str, Any] = {
            "file": _get_loop_file(record),
            "counts": self._view.counts.get(record.path),
            "marked_done": record.path in self._paths_marked_done,
            "absorbed": record.is_final_failure,
            "duration": round(record.duration, _DECIMAL_DIGITS),
        }
        if record.error and record.error.path == record.path:
            outcome["error"] = to_json_value(record.error)
        timing = self._timeline.timings.get(record.path)
        if timing:
            outcome["ready"] = round(timing.ready, _DECIMAL_DIGITS)
            outcome["spans"] = [_serialize_span(span) for span in timing.spans]
        return outcome


def _serialize_span(span: Span) -> list[float | None]:
    start = round(span.start, _DECIMAL_DIGITS)
    if span.end == inf:
        return [start, None]
    return [start, round(span.end, _DECIMAL_DIGITS)]


def _get_loop_file(record: TaskRecord) -> str | None:
    """Return the file of `record`, if it is a pass of a loop over files.

    Other loop items are not reported, since one may be a row of data or a password.
    """
    if record.kind != "pass" or not record.parent:
        return None
    files = record.parent.decisions.get(FILES_KEY)
    index = int(record.name[1:-1]) - 1  # the name is the pass number in brackets
    if isinstance(files, list | tuple) and index < len(files):
        return str(files[index])
    return None
