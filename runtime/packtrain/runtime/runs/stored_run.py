"""The `Run` implementation for a finished run, or a run of another process."""

import asyncio
from collections.abc import AsyncIterator

from packtrain.engine import Ledger
from packtrain.events import Bookkeeping, Event, RunFinished, RunStarted
from packtrain.runtime.result import Result, create_result
from packtrain.runtime.runs.live_run import Run
from packtrain.runtime.runs.run_view import RunView
from packtrain.runtime.runs.termination import cancel_run
from packtrain.state.repository import StateRepository


class StoredRun(Run):
    """A handle that reads `run_id` from the journal of `repository`."""

    def __init__(self, run_id: str, repository: StateRepository) -> None:
        self.id = run_id
        self._repository = repository
        self._loop = asyncio.get_running_loop()

    async def events(self, *, follow: bool = True) -> AsyncIterator[Event]:
        """Yield the events of every attempt; with `follow`, until the run ends."""
        async for event in self._repository.history.read_events(self.id, follow=follow):
            if not isinstance(event, Bookkeeping):
                yield event

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(
            self._repository.start_operation, cancel_run(self._repository, self.id)
        )

    async def wait(self) -> Result:
        ledger = Ledger()
        finished = None
        history = self._repository.history
        async for event in history.read_events(self.id, include_logs=False, follow=True):
            ledger.apply(event)
            if isinstance(event, RunStarted):
                started = event
                finished = None
            elif isinstance(event, RunFinished):
                finished = event
        self._repository.clear_cancel_request(self.id)
        if finished is None or finished.status == "waiting":  # its process died
            summary = await history.find(self.id)
            finished = RunFinished(
                run=self.id,
                path=started.path,
                status="cancelled" if summary.status == "cancelled" else "interrupted",
                duration=(event.time - started.time).total_seconds(),
            )
        return create_result(finished, ledger)

    async def build_view(self, status: str) -> RunView:
        """Return the run's view. `status` is from its summary, which detects a dead process."""
        view = RunView()
        async for _, event in self._repository.history.read_entries(
            self.id, excluded_events=["log"]
        ):
            view.apply(event)
        view.status = status
        return view
