"""Checks that keep a new run of a job from repeating an earlier run's work.

The caller holds the job's lock, so no other run of the job starts between a check and the start.
"""

from dataclasses import dataclass
from datetime import datetime

from packtrain.engine import Ledger
from packtrain.errors import DuplicateFiringError, OverlapError, UnfinishedRunError
from packtrain.model import Job
from packtrain.state.journal.queries import IN_PROGRESS_STATUSES, History, RunSummary
from packtrain.state.repository import StateRepository


async def has_committed_writes(history: History, run_id: str) -> bool:
    """Return True if any attempt of `run_id` committed a write, which a new run could repeat."""
    ledger = Ledger()
    async for event in history.read_events(run_id, include_logs=False):
        ledger.apply(event)
    return ledger.has_committed_writes


async def ensure_fire_time_is_new(
    repository: StateRepository, identity: str, fire_time: datetime
) -> None:
    """Raise DuplicateFiringError if a schedule has already started `identity` for `fire_time`."""
    if await repository.schedules.has_run(identity, fire_time):
        raise DuplicateFiringError(
            f"the firing of {fire_time.isoformat()} has already started a run"
        )


async def ensure_job_is_idle(
    history: History, identity: str, where: str = "true", *values: object
) -> None:
    """Raise OverlapError if the job `identity` has a run in progress that matches `where`.

    `values` are the parameters of that SQL condition. A queued or suspended run has no process
    that could hold the job's lock.
    """
    condition = f"identity = ? AND status IN {IN_PROGRESS_STATUSES} AND ({where})"
    for run in await history.list_runs(-1, condition, identity, *values):
        if run.is_in_progress:
            raise OverlapError(f"the job is already running; run {run.id} is {run.status}")


@dataclass(frozen=True, kw_only=True)
class Admission:
    """A request for a new run of `job`. `inputs_digest` covers its parameters and environment."""

    history: History
    job: Job
    identity: str
    inputs_digest: str
    backfill_time: datetime | None
    is_fresh: bool
    is_rejection: bool

    async def find_run_to_resume(self) -> RunSummary | None:
        """Return the unfinished run that a backfill of the same fire time must resume.

        Raise DuplicateFiringError if the last run of that fire time succeeded.
        """
        if self.backfill_time is None or self.is_fresh:
            return None
        for run in await self._list_equivalent_runs(limit=1):
            if run.status == "succeeded":
                raise DuplicateFiringError(
                    f"run {run.id} has already succeeded for {self.backfill_time.isoformat()}; "
                    "use --fresh to run it again"
                )
            is_open = run in await self.history.list_open_runs(self.identity)
            if is_open and await self._is_blocking(run):
                return run
        return None

    async def admit_new_run(self) -> list[str]:
        """Return the ids of the open runs that the new run supersedes.

        Raise UnfinishedRunError if an open run has committed writes, unless `is_fresh`.
        """
        superseded_ids = []
        for run in await self.history.list_open_runs(self.identity):
            if run.status == "queued":
                raise OverlapError(f"the job is already running; run {run.id} is queued")
            if not await self._is_blocking(run):
                superseded_ids.append(run.id)
            elif self.is_fresh:
                if self.job.after_failure == "hold" or run in await self._list_equivalent_runs():
                    superseded_ids.append(run.id)
            elif not self.is_rejection:
                raise UnfinishedRunError(
                    f"run {run.id} of the job '{run.job}' is unfinished ({run.status}) and has "
                    "committed writes, which a new run could repeat. Finish it with "
                    f"'packtrain resume {run.id}', close it with 'packtrain abandon {run.id}', "
                    "or start a new run anyway with --fresh"
                )
        return superseded_ids

    async def _is_blocking(self, run: RunSummary) -> bool:
        if self.job.after_failure == "fresh":
            return False
        return await has_committed_writes(self.history, run.id)

    async def _list_equivalent_runs(self, limit: int = -1) -> list[RunSummary]:
        """Return the runs with the same inputs and, in a backfill, the same scheduled time."""
        condition = "identity = ? AND inputs = ? AND job IS NOT NULL"
        values: list[object] = [self.identity, self.inputs_digest]
        if self.backfill_time is None:
            condition += " AND status != 'succeeded'"
        else:
            condition += " AND scheduled = ?"
            values.append(self.backfill_time.timestamp())
        return await self.history.list_runs(limit, condition, *values)
