"""Stores the `RunFinished` that an attempt could not publish, because its process died."""

import json

from packtrain.events import Failure, RunFinished, RunStatus
from packtrain.state.journal.queries import NEEDS_OWNER
from packtrain.state.repository import StateRepository

PROCESS_DIED = "the process that ran it died, or the machine stopped"

# The condition is a part of the insert, so that several processes store one event, and none
# stores it after the next attempt has been queued or has started.
_IS_ATTEMPT_OPEN = """(
    SELECT event = 'run_started' AND coalesce(json_extract(body, '$.attempt'), 1) = ?2
    FROM journal WHERE run = ?1 AND event IN ('run_queued', 'run_started', 'run_finished')
    ORDER BY id DESC LIMIT 1
)"""


async def record_interrupted_runs(repository: StateRepository) -> None:
    """Store the end of each run whose process has died. Its notifications remain to be sent."""
    for run in await repository.history.list_runs(-1, NEEDS_OWNER):
        if run.status in ("interrupted", "cancelled"):
            await record_interrupted_attempt(
                repository, run.id, run.package, run.attempt, status=run.status
            )


async def record_interrupted_attempt(
    repository: StateRepository,
    run_id: str,
    package_name: str,
    attempt: int,
    *,
    status: RunStatus = "interrupted",
) -> None:
    """Store the end of `attempt` of `run_id`, unless it has one or is not the latest attempt."""
    database = repository.database
    if not await database.execute(f"SELECT 1 WHERE {_IS_ATTEMPT_OPEN}", (run_id, attempt)):
        return
    task_path = await repository.history.find_last_unfinished_task(run_id)
    error = Failure(path=task_path or package_name, type="Interrupted", message=PROCESS_DIED)
    event = RunFinished(run=run_id, path=package_name, status=status, duration=0, error=error)
    await database.execute(
        f"INSERT INTO journal (run, event, body) SELECT ?1, ?3, ?4 WHERE {_IS_ATTEMPT_OPEN}",
        (run_id, attempt, event.event, json.dumps(repository.codec.encode(event))),
    )
