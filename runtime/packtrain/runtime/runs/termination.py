"""Ending a run through the state file, whichever process owns it, or if none does."""

import asyncio

from packtrain.events import Failure, RunFinished, RunStatus
from packtrain.state.journal.queries import RunSummary
from packtrain.state.repository import StateRepository
from packtrain.subscribers.journal_writer import JournalWriter

_RETRY_INTERVAL = 0.02


async def cancel_run(repository: StateRepository, run_id: str) -> RunSummary:
    """Cancel `run_id` if it is in progress, and return its summary.

    A run with a live owner is `cancelling` until the owner has stopped it. A queued or waiting
    run without one is `cancelled` at once.
    """
    history = repository.history
    while (run := await history.find(run_id)).is_in_progress:
        owner = await history.find_live_owner(run.id)
        if owner:
            # The file is created first, so that a crash cannot leave the owner uninformed.
            repository.request_cancel(run.id)
            if await history.mark_cancelling(run.id, owner):
                return await history.find(run.id)
        elif not await end_unowned_run(repository, run, "cancelled"):
            await asyncio.sleep(_RETRY_INTERVAL)  # another process is starting it
    return run


async def end_unowned_run(
    repository: StateRepository, run: RunSummary, status: RunStatus, error: Failure | None = None
) -> bool:
    """End the queued or suspended `run` with `status`. Return False if it is locked or has changed.

    A scheduler sends its notifications, as for any run whose process could not.
    """
    async with repository.try_lock_run(run.id) as is_locked:
        if not is_locked or await repository.history.find(run.id) != run:
            return False
        finished = RunFinished(run=run.id, path=run.package, status=status, duration=0, error=error)
        await JournalWriter(repository).handle(finished)
        repository.clear_cancel_request(run.id)
        return True
