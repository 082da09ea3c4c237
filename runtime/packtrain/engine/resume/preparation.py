"""Preparation of a resume: recovery of in-doubt commits, and detection of edited tasks."""

from collections.abc import Collection, Mapping

from packtrain.engine.frame import Run
from packtrain.engine.ledger.record import get_static_path
from packtrain.engine.planning.task_index import iterate_reachable_tasks
from packtrain.engine.resume.change_detection import find_changed_tasks
from packtrain.errors import RefusedError, format_unknown_name
from packtrain.events import Event, Overruled, WaitEnded
from packtrain.model import For, Foreach, Task
lazy from packtrain.engine.resume.commit_recovery import recover_commits


async def prepare_resume(
    run: Run, done: Collection[str], redo: Collection[str], *, force: bool
) -> list[Event]:
    """Advance the ledger of `run` to the resume point, and return the events applied to it.

    `done` and `redo` are the task paths of `--done` and `--redo`. Unless `force` is true, raise
    `RefusedError` if a finished task has changed.
    """
    ledger = run.ledger
    package = run.root.package
    tasks: dict[str, Task] = {}
    reachable_tasks = iterate_reachable_tasks(run.library, package.project, package.definition)
    async for path, task in reachable_tasks:
        tasks[path] = task
        await run.yield_periodically(len(tasks))
    overrides = {_resolve_task_path(run, path, tasks): False for path in redo}
    for path in done:
        if not overrides.setdefault(_resolve_task_path(run, path, tasks), True):
            raise RefusedError(f"{path} cannot be both done and to be done again")
    events: list[Event] = [*await recover_commits(run, ledger, overrides)]
    events += [
        Overruled(run=run.id, path=path, done=is_done) for path, is_done in overrides.items()
    ]
    for event in events:
        ledger.apply(event)
    await run.threads.run(ledger.reopen, run.root.path)
    events += _end_obsolete_waits(run)
    if force:
        return events
    changed_paths = await find_changed_tasks(run, tasks)
    if changed_paths:
        summary = ", ".join(changed_paths[:10])
        raise RefusedError(
            f"cannot resume {run.id}: {summary} had finished, and has since been "
            "changed or removed. Use --redo PATH to run it again, --force to keep its earlier "
            "result, or start a new run"
        )
    return events


def _end_obsolete_waits(run: Run) -> list[Event]:
    """End the open waits whose task is done or starts afresh, so that they receive no signal."""
    events: list[Event] = []
    for path, wait in list(run.ledger.waits.open_waits.items()):
        record = run.ledger.records.get(path)
        if record is None or record.is_done:
            ended = WaitEnded(run=run.id, path=path, wait_id=wait.wait_id)
            run.ledger.apply(ended)
            events.append(ended)
    return events


def _resolve_task_path(run: Run, path: str, tasks: Mapping[str, Task]) -> str:
    """Return the full form of the task `path`, which may omit the root package's name."""
    for candidate in (path, f"{run.root.path}/{path}"):
        if candidate in run.ledger.records:
            return candidate
        static_path = get_static_path(candidate)
        if static_path in tasks:
            loops = [
                task_path
                for task_path, task in tasks.items()
                if isinstance(task.action, For | Foreach)
            ]
            loop_depth = sum(static_path.startswith(f"{loop}/") for loop in loops)
            if loop_depth != candidate.count("[") or candidate.endswith("]"):
                raise RefusedError(
                    f"name a task inside a loop with its pass, as in loop[1]/task: {path}"
                )
            return candidate
    valid_paths = [*run.ledger.records, *tasks]
    for valid_path in valid_paths:
        if valid_path.endswith(f"/{path}"):
            raise RefusedError(f"unknown task '{path}'; did you mean '{valid_path}'?")
    raise RefusedError(format_unknown_name("task", path, valid_paths[:5000]))
