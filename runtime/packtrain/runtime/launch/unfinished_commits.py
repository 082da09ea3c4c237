"""Completes or undoes the commits that a run left in doubt, when that run is not resumed."""

from packtrain.engine import Execution, Ledger
from packtrain.errors import RefusedError
from packtrain.state.file_locks import FileLock, LockHeldError
from packtrain.state.journal.queries import NEEDS_OWNER
from packtrain.state.repository import StateRepository
from packtrain.subscribers.journal_writer import JournalWriter
lazy from packtrain.engine.resume.commit_recovery import recover_commits

_MAX_RUNS = 5
"""Each start handles the runs before it, so only runs that overlapped leave more than one."""

_IGNORED_EVENTS = ("log", "progress", "task_started", "task_finished", "task_retrying", "decided")
_IS_UNFINISHED_SINCE_LAST_SUCCESS = (
    "identity = ? AND status NOT IN ('succeeded', 'abandoned', 'waiting') AND attempt > 0 "
    f"AND ({NEEDS_OWNER} OR "
    "number > (SELECT coalesce(max(number), 0) FROM runs WHERE identity = ? "
    "AND status = 'succeeded'))"
)


async def recover_run_commits(
    execution: Execution, repository: StateRepository, journal: JournalWriter, run_id: str
) -> str | None:
    """Complete or undo the commits in doubt of `run_id`, and remove its staged files.

    The caller holds the run's lock, and `execution` supplies connection types and threads. If a
    commit's outcome cannot be determined, everything is left for a resume and a warning returned.
    """
    entries = repository.history.read_entries(run_id, excluded_events=_IGNORED_EVENTS)
    ledger = Ledger([event async for _, event in entries])
    if not ledger.pending_commits and not ledger.staged_paths:
        return None
    try:
        outcomes = await recover_commits(execution.state, ledger, {})
    except RefusedError as error:
        return execution.mask(f"run {run_id} has an unfinished commit: {error}")
    if outcomes:
        await journal.handle_batch(outcomes)
    return None


async def recover_earlier_runs(
    execution: Execution, repository: StateRepository, journal: JournalWriter, identity: str
) -> list[str]:
    """Call `recover_run_commits` for the latest unfinished runs of `identity`. Return warnings.

    A new run would otherwise load a file whose rows were committed and whose move was not.
    """
    runs = await repository.history.list_runs(
        _MAX_RUNS, _IS_UNFINISHED_SINCE_LAST_SUCCESS, identity, identity
    )
    warnings = []
    for run in reversed(runs):
        if run.is_in_progress:
            continue
        lock_file = repository.get_run_lock_file(run.id)
        try:
            lock = await execution.state.threads.run(FileLock.acquire, lock_file)
        except LockHeldError:
            continue  # it is being resumed
        try:
            if warning := await recover_run_commits(execution, repository, journal, run.id):
                warnings.append(warning)
        finally:
            lock.release()
    return warnings
