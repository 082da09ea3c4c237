"""The displayed state of a run: each task's status, timing and row counts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from packtrain import events
from packtrain.engine import Ledger, TaskRecord
from packtrain.state.journal.queries import IN_PROGRESS_STATUSES


class RunView:
    """Folds a run's events into the engine's `ledger`, and adds what only a display needs."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.root_path = ""
        """The path of the top package."""
        self.status = "running"
        self.duration = 0.0
        self.parameters: Mapping[str, Any] = {}
        self.start_times: dict[str, datetime] = {}
        """The start time of the run and of each unfinished task, by path."""
        self.counts: dict[str, Mapping[str, int]] = {}
        """The latest progress counts, by task path."""
        self._transactions_by_task: dict[str, str] = {}
        self._rolled_back_transactions: set[str] = set()

    def apply(self, event: events.Event) -> None:
        """Update the view with `event`, the run's next event."""
        path = event.path
        record = self.ledger.records.get(path)
        if record and record.status == "not_run" and record.parent:
            # Moves it to the end, so that it is displayed below its predecessors.
            siblings = record.parent.children
            siblings[path] = siblings.pop(path)
        self.ledger.apply(event)
        match event:
            case events.RunQueued():
                self.status = "queued"
                self.parameters = event.parameters
            case events.RunStatusChanged() if self.status != "cancelling":
                self.status = event.status
            case events.RunStarted():
                self.root_path = path
                self.status = "running"
                self.parameters = event.parameters
                self.start_times = {path: event.time}
                self._rolled_back_transactions.discard(path)
            case events.RunFinished():
                self.status = event.status
                self.duration = event.duration
            case events.TaskStarted():
                self.start_times[path] = event.time
                self.counts.pop(path, None)
                self.ledger.records[path].restored = False
                self._rolled_back_transactions.discard(path)
                self._transactions_by_task.pop(path, None)
                if event.transaction:
                    self._transactions_by_task[path] = event.transaction
            case events.TaskFinished():
                self.start_times.pop(path, None)
                if event.status == "restored" and not self.ledger.get_finished_record(path):
                    self.ledger.apply(replace(event, status="succeeded"))
                    self.ledger.records[path].restored = True
            case events.RolledBack():
                self._rolled_back_transactions.add(path)
            case events.Overruled():
                self._transactions_by_task.pop(path, None)
            case events.Progress():
                self.counts[path] = event.counts

    def get_status(self, record: TaskRecord) -> str:
        """Return the task status of `record`, or one that only a display has.

        Those are `running`, `waiting`, `interrupted` and `rolled_back`.
        """
        if record.parent is None:
            return self.status
        if record.status == "succeeded" and self._is_rolled_back(record.path):
            return "rolled_back"
        if record.restored:
            return "restored"
        if record.status:
            return record.status
        if record.path not in self.start_times:
            return "not_run"
        if self.status == "waiting":
            return "waiting"
        return "running" if self.status in IN_PROGRESS_STATUSES else "interrupted"

    def describe_tasks(self) -> Iterator[dict[str, Any]]:
        """Yield a description of each task, with the keys of the JSON output."""
        for record in self.ledger.records.values():
            if record.parent:
                yield {
                    "path": record.path,
                    "kind": record.kind,
                    "status": self.get_status(record),
                    "duration": record.duration,
                    "attempts": record.attempts,
                    "counts": self.counts.get(record.path, {}),
                    "error": record.error,
                }

    def _is_rolled_back(self, task_path: str) -> bool:
        transaction = self._transactions_by_task.get(task_path)
        if transaction is None or transaction in self.ledger.pending_commits:
            return False
        if transaction in self._rolled_back_transactions:
            return True
        # A crash rolls back a transaction that has not begun to commit, without an event.
        return self.status in ("interrupted", "abandoned") and not self.ledger.get_finished_record(
            transaction
        )
