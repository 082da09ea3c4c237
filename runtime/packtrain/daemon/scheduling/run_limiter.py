"""The limit `max_runs`, which does not count the runs that only wait in their process."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from packtrain.daemon.scheduling.run_request import RunIdCallback
from packtrain.state.journal.queries import History, RunSummary

MAX_IDLE_RUNS = 128
"""Further idle runs count against `max_runs`, since each of them may have a process."""

_IS_IDLE = "id IN (SELECT value FROM json_each(?)) AND +status IN ('queued', 'waiting')"


class RunLimiter:
    """Finds the *idle* runs among those that one scheduler executes, by their status in `history`.

    An idle run waits for its job's pool, or for a signal or an approval without being suspended.
    It continues without a further check, so `max_runs` can then be exceeded until a run ends.
    """

    def __init__(self, history: History, max_runs: int) -> None:
        self.max_runs = max_runs
        self.capacity = anyio.CapacityLimiter(max_runs)
        """Has `max_runs` tokens, and one for each idle run."""
        self.idle_runs: list[RunSummary] = []
        self._history = history
        self._run_ids: list[str] = []

    @contextmanager
    def track_run(self) -> Iterator[RunIdCallback]:
        """Yield a callback for the id of a run that has started, and that ends with this block."""
        tracked_ids: list[str] = []

        def add_run(run_id: str) -> None:
            tracked_ids.append(run_id)
            self._run_ids.append(run_id)

        try:
            yield add_run
        finally:
            for run_id in tracked_ids:
                self._run_ids.remove(run_id)
            self._set_idle_runs(self.idle_runs)

    async def refresh_idle_runs(self) -> None:
        """Update `idle_runs` and `capacity` from the history."""
        if self._run_ids:
            run_ids = json.dumps(self._run_ids)
            self._set_idle_runs(await self._history.list_runs(MAX_IDLE_RUNS, _IS_IDLE, run_ids))

    def _set_idle_runs(self, runs: list[RunSummary]) -> None:
        self.idle_runs = [run for run in runs if run.id in self._run_ids]
        self.capacity.total_tokens = self.max_runs + len(self.idle_runs)
