"""Closing an unfinished run, so that nothing resumes it."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from packtrain.engine import Execution, RunOptions
from packtrain.errors import RefusedError
from packtrain.events import Event, Log, RunFinished
from packtrain.log import get_logger
from packtrain.model import Package, Project
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.launch.run_metadata import RunMetadata, find_last_start
from packtrain.runtime.launch.unfinished_commits import recover_run_commits
from packtrain.state.checkpoint_file import read_checkpoint
from packtrain.state.file_locks import FileLock, LockHeldError
from packtrain.state.journal.queries import RunSummary


async def abandon_run(launcher: RunLauncher, run_id: str) -> RunSummary:
    """Record `run_id` as abandoned, and return its summary. Repeating the call changes nothing.

    Raise RefusedError if the run is in progress in a live process, or has succeeded.
    """
    repository = launcher.require_repository()
    assert launcher.journal
    run_id = (await repository.history.find(run_id)).id  # the argument may be a prefix
    with launcher.open_loader() as (_, threads):
        try:
            lock = await threads.run(FileLock.acquire, repository.get_run_lock_file(run_id))
        except LockHeldError:
            raise RefusedError(
                f"cannot abandon run {run_id}: it is being resumed; cancel it first"
            ) from None
        except OSError as error:
            raise RefusedError(f"cannot lock run {run_id}: {error.strerror}") from None
        try:
            run = await repository.history.find(run_id)
            if run.status == "abandoned":
                return run
            if await repository.history.find_live_owner(run_id):
                raise RefusedError(
                    f"cannot abandon run {run_id}: it is {run.status}; cancel it first"
                )
            if run.status == "succeeded":
                raise RefusedError(f"cannot abandon run {run_id}: it succeeded")
            events = [
                event async for event in repository.history.read_events(run_id, include_logs=False)
            ]
            if run.attempt:
                metadata = RunMetadata.from_event(find_last_start(events))
                if checkpoint_file := metadata.saved_checkpoint_file:
                    await threads.run(_remove_checkpoint, Path(checkpoint_file), run_id)
                await _recover_commits(launcher, run)
            await repository.outbox.mark_notified(run_id)
            await launcher.journal.handle_batch(_create_final_events(run, events))
            return await repository.history.find(run_id)
        finally:
            lock.release()


async def _recover_commits(launcher: RunLauncher, run: RunSummary) -> None:
    """A commit that stays in doubt keeps its staged files, and does not prevent abandoning."""
    assert launcher.journal
    with launcher.open_loader() as (loader, threads):
        execution = Execution(
            Project(run.project), Package(run.package), RunOptions(), loader, threads
        )
        try:
            await execution.bind()
            repository = launcher.require_repository()
            warning = await recover_run_commits(execution, repository, launcher.journal, run.id)
        finally:
            await execution.close()
    if warning:
        get_logger().warning(warning, run=run.id)
        await launcher.journal.handle(
            Log(run=run.id, path=run.package, level="warning", message=warning)
        )


def _create_final_events(run: RunSummary, events: list[Event]) -> list[Event]:
    """Return the abandonment, preceded by the end of the last attempt if its process died."""
    if run.is_in_progress:
        return [RunFinished(run=run.id, path=run.package, status="abandoned", duration=0)]
    final_events: list[Event] = []
    if run.finished:
        finished = next(event for event in reversed(events) if isinstance(event, RunFinished))
    else:
        finished = RunFinished(
            run=run.id, path=run.package, time=events[-1].time, status="interrupted", duration=0
        )
        final_events.append(finished)
    final_events.append(replace(finished, status="abandoned", time=datetime.now(UTC)))
    return final_events


def _remove_checkpoint(file: Path, run_id: str) -> None:
    """Remove `file` if it belongs to `run_id`, since it can resume the run without the journal."""
    checkpoint = None
    with suppress(RefusedError):  # an unreadable file resumes nothing
        checkpoint = read_checkpoint(file)
    if checkpoint and checkpoint["run"] == run_id:
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise RefusedError(
                f"cannot remove the checkpoint file {file}: {error.strerror}"
            ) from None
