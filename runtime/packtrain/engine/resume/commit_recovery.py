"""Recovery of the commits that a crash or an error left in doubt."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from packtrain.contracts import Database
from packtrain.engine.commit.staged_files import remove_temporary_paths
from packtrain.engine.frame import Run
from packtrain.engine.ledger.run_ledger import Ledger
from packtrain.engine.scope import connections, evaluation
from packtrain.errors import PacktrainError, RefusedError
from packtrain.events import CommitFinished, CommitStarted, Event
from packtrain.file_changes import commit_changes
from packtrain.file_changes.records import complete_legacy_appends, decode_change
from packtrain.model.values.serialization import UnsavedValue


class UnknownOutcomeError(RefusedError):
    """The database cannot report whether an in-doubt transaction committed."""


async def recover_commits(run: Run, ledger: Ledger, user_decisions: dict[str, bool]) -> list[Event]:
    """Resolve the pending commits of `ledger`, and remove its last attempt's temporary files.

    `run` supplies connections and threads. If the database cannot report an outcome, it is popped
    from `user_decisions`, which is keyed by path. Return the outcomes as events for the journal.
    """
    commits = list(ledger.pending_commits.values())
    records_by_path = {commit.path: _get_file_records(run, commit) for commit in commits}
    for path, records in records_by_path.items():
        await _run_file_step(run, path, complete_legacy_appends, records)
    outcomes: list[Event] = []
    for commit in commits:
        is_committed = await _resolve_commit(run, commit, user_decisions)
        if is_committed:
            changes = list(map(decode_change, records_by_path[commit.path]))
            await _run_file_step(run, commit.path, commit_changes, changes)
            outcomes += commit.create_signal_events()
        outcomes.append(CommitFinished(run=commit.run, path=commit.path, committed=is_committed))
    staged_paths = [run.restore_value(value).content for value in ledger.staged_paths]
    if staged_paths:
        readable_paths = [path for path in staged_paths if isinstance(path, str)]
        await run.threads.run(remove_temporary_paths, readable_paths)
    return outcomes


def _get_file_records(run: Run, commit: CommitStarted) -> Any:
    records = run.restore_value(commit.files).content
    if isinstance(records, UnsavedValue):
        raise RefusedError(
            f"cannot finish the commit of {commit.path}: the state's key file is lost"
        )
    return records


async def _run_file_step(
    run: Run, path: str, function: Callable[[Any], None], argument: Any
) -> None:
    try:
        await run.threads.run(function, argument)
    except (OSError, PacktrainError) as error:
        raise RefusedError(f"cannot finish the commit of {path}: {error}") from None


async def _resolve_commit(run: Run, commit: CommitStarted, user_decisions: dict[str, bool]) -> bool:
    """Return whether `commit` took effect. Without a database, its journal record commits it."""
    if not commit.database:
        return True
    is_committed = await _query_commit_status(run, commit.database)
    if is_committed is not None:
        return is_committed
    if commit.path in user_decisions:
        return user_decisions.pop(commit.path)
    raise UnknownOutcomeError(
        f"cannot tell whether {commit.path} committed on '{commit.database['name']}' before the "
        f"run stopped. Look in the database, then resume with --done '{commit.path}' if its "
        f"changes are there, or --redo '{commit.path}' if they are not"
    )


async def _query_commit_status(run: Run, database: Mapping[str, Any]) -> bool | None:
    """Return whether the receipt in `database` was committed, or None if that is unknown.

    Try the recorded settings, and then the current ones, since a password may have changed.
    """
    settings = run.restore_value(database["settings"]).content
    with suppress(PacktrainError, OSError):
        if isinstance(settings, dict):
            scheme = connections.get_scheme(settings["url"])
            connection_type = await run.library.load_connection_type(scheme)
            recorded = evaluation.build_settings(connection_type, settings)
            assert isinstance(recorded, Database)
            outcome = await recorded.was_committed(database["folder"], database["receipt"])
            # Only a server's receipt identifies the server; another file would report False.
            if outcome is not None or recorded.writer_lock(database["folder"]):
                return outcome
    with suppress(PacktrainError, OSError):
        resolved = await connections.resolve_connection(run.root, database["name"])
        connection = resolved.connection
        if isinstance(connection, Database) and not connection.writer_lock(resolved.directory):
            return await connection.was_committed(resolved.directory, database["receipt"])
    return None
