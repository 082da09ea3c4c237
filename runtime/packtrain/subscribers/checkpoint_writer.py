"""Maintains a package's checkpoint file, which exists until its run succeeds."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from packtrain.engine import Ledger
from packtrain.errors import StateError
from packtrain.events import Event, Log, Progress, RunFinished, RunStarted, to_json_value
from packtrain.state.checkpoint_file import write_checkpoint
from packtrain.state.journal.event_codec import EventCodec


class CheckpointWriter:
    """A durable subscriber that writes `file` when an attempt starts and when it ends.

    The file includes `previous_events`, the events of the run's earlier attempts.
    """

    durable = True
    when_full = "wait"
    deadline = 0.0

    def __init__(
        self,
        file: Path,
        codec: EventCodec,
        previous_events: Iterable[Event],
        run_in_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        self._file = file
        self._codec = codec
        self._events = list(previous_events)
        self._run_in_thread = run_in_thread

    async def handle(self, event: Event) -> None:
        if not isinstance(event, Log | Progress):
            self._events.append(event)
        if isinstance(event, RunStarted | RunFinished):
            try:
                await self._run_in_thread(self._update_file, event)
            except OSError as error:
                raise StateError(
                    f"cannot write the checkpoint file {self._file}: {error}"
                ) from None

    async def handle_batch(self, events: Sequence[Event]) -> None:
        for event in events:
            await self.handle(event)

    def _update_file(self, last_event: RunStarted | RunFinished) -> None:
        if isinstance(last_event, RunFinished) and last_event.status == "succeeded":
            self._file.unlink(missing_ok=True)
            return
        journal = [self._codec.encode(event) for event in self._events]
        write_checkpoint(self._file, self._create_summary(last_event), journal)

    def _create_summary(self, last_event: RunStarted | RunFinished) -> dict[str, Any]:
        started = next(event for event in reversed(self._events) if isinstance(event, RunStarted))
        ledger = Ledger(self._events)
        ledger.reopen(started.path)
        summary: dict[str, Any] = {
            "package": started.path,
            "run": started.run,
            "status": "running",
            "written": last_event.time.isoformat(),
            "error": None,
            "parameters": started.parameters,
            "variables": {},
            "finished": [path for path, record in ledger.records.items() if record.is_done],
        }
        if isinstance(last_event, RunFinished):
            summary["status"] = last_event.status
            summary["variables"] = to_json_value(last_event.variables)
            if last_event.error:
                summary["error"] = str(last_event.error)
        return summary
