"""The state of a run, derived from its events alone.

The engine updates a ledger during the run. A resume builds one from the journal to find what to
skip. A retry of a container or child uses it in the same way, so neither repeats finished work.
"""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Any

from packtrain import events
from packtrain.contracts import FileListing
from packtrain.engine.ledger.followers import plan_followers
from packtrain.engine.ledger.record import TaskRecord, is_within
from packtrain.engine.ledger.wait_history import WaitHistory
from packtrain.engine.ledger.write_history import MISSING, WriteHistory
from packtrain.errors import TaskError
from packtrain.events import Event, Failure
from packtrain.model import Secret
from packtrain.model.graph_validation import HANDLER_PREFIX
from packtrain.model.values.serialization import UnsavedValue
lazy from packtrain.engine.ledger.input_files import InputFiles
lazy from packtrain.file_changes.records import decode_change

FILES_KEY = "files"
ITEMS_KEY = "items"
NOTE_KEY = "note"
CONDITION_KEY_PREFIX = "when "
_NO_VARIABLES = frozenset[tuple[str, str]]()


class Ledger:
    """A fold over a run's events, starting with `history`. `records` is keyed by task path."""

    def __init__(self, history: Iterable[Event] = ()) -> None:
        self.records: dict[str, TaskRecord] = {}
        self.pending_commits: dict[str, events.CommitStarted] = {}
        self.writes = WriteHistory()
        self.waits = WaitHistory()
        self.repeated_paths: list[str] = []
        """The finished tasks that the last resume or retry repeats."""
        self.retained_paths: list[str] = []
        """The finished tasks that are not repeated, although they follow a repeated task."""
        self.reverted_variables: set[tuple[str, str]] = set()
        """The variables that the repeated tasks had written."""
        self.last_decided: dict[str, Any] = {}
        """The latest list or mapping under each key, which a loop may bind again and again."""
        self.staged_paths: list[Any] = []
        """The temporary files that the last attempt made."""
        self.inputs: InputFiles | None = None
        self._removed_notes: dict[str, Any] = {}
        self._preceding_loads: dict[str, TaskRecord] = {}
        self._has_finished_commit = False
        self._sequence_number = 0
        self._uncommitted: dict[str, list[TaskRecord]] = {}
        for event in history:
            self.apply(event)

    @property
    def has_committed_writes(self) -> bool:
        """True if the run has written to a database or file, sent a signal, or may have."""
        return self._has_finished_commit or bool(self.pending_commits)

    def get_finished_record(self, path: str) -> TaskRecord | None:
        """Return the record of `path` if it is done, or else None."""
        record = self.records.get(path)
        if record and record.is_done:
            return record
        return None

    def get_decision(self, path: str, key: str) -> Any:
        """Return the value that the task `path` recorded under `key`, or `MISSING`."""
        record = self.records.get(path)
        if record is None:
            return MISSING
        return record.decisions.get(key, MISSING)

    def get_note(self, path: str) -> Any:
        """Return the last note of the task `path`, or `MISSING`."""
        note = self.get_decision(path, NOTE_KEY)
        if note is MISSING:
            return self._removed_notes.get(path, MISSING)
        return note

    def get_setting_changes(self, connection_name: str) -> list[Any]:
        """Return the session changes that successful tasks made on `connection_name`, in order."""
        records = [
            record
            for record in self.records.values()
            if record.setting_changes and record.has_durable_success
        ]
        changes = []
        for record in sorted(records, key=attrgetter("sequence_number")):
            by_connection = _unwrap_value(record.setting_changes)
            if by_connection is None:
                raise TaskError(
                    f"the session settings that {record.path} made were not stored; "
                    f"resume with --redo '{record.path}'"
                )
            changes += by_connection.get(connection_name, ())
        return changes

    def check_cleanup(self, path: str, cleared_tables: Collection[str]) -> None:
        """Raise `TaskError` if repeating the task `path` would delete unprocessed rows.

        Those are rows added to `cleared_tables` after the retained load that precedes the task.
        """
        scope = path
        while scope and scope not in self._preceding_loads:
            scope = _get_parent_path(scope)
        load = self._preceding_loads.get(scope)
        if load is None or self.records.get(load.path) is not load:
            return
        for record in self.records.values():
            if record.sequence_number <= load.sequence_number or not record.has_durable_success:
                continue
            tables = set(cleared_tables).intersection(record.loaded_tables)
            if tables and not any(
                is_within(record.path, follower_path) for follower_path in self._preceding_loads
            ):
                raise TaskError(
                    f"{record.path} has added rows to {min(tables)} since {load.path} ran, which "
                    f"was restored, and this task would delete them. Resume with --redo "
                    f"'{load.path}' to process them first, or with --done '{path}' to keep them"
                )

    def apply(self, event: Event) -> None:
        """Update the ledger with `event`. Events that do not affect it are ignored."""
        match event:
            case events.TaskStarted():
                self._apply_start(event)
            case events.TaskFinished() if event.status != "restored":
                self._apply_finish(event)
            case events.Decided():
                self._apply_decision(event)
            case events.Absorbed():
                self._apply_absorption(self._get_or_create_record(event.path), event.counted_up_to)
            case events.CommitStarted():
                self.pending_commits[event.path] = event
            case events.CommitFinished():
                self._apply_commit(event)
            case events.FileStaged():
                self.staged_paths.append(event.value)
            case events.InputsRecorded():
                self._record_inputs(event)
            case events.EffectsRecorded():
                self._record_effects(event)
            case events.RolledBack():
                for record in self._uncommitted.get(event.path, ()):
                    record.is_rolled_back = True
            case events.Overruled():
                self._apply_override(self._get_or_create_record(event.path), event.done)
            case events.TaskRetrying():
                self._get_or_create_record(event.path).last_wait = None
                self.repeated_paths = []
                self.retained_paths = []
                self.reverted_variables = set()
                self.reopen(event.path)
            case events.RunStarted() if not self.records:
                self._get_or_create_record(event.path)
            case events.RunStarted():
                self.staged_paths = []
                self.waits.continue_attempts()
                self.reopen(event.path)
                for record in self.records.values():
                    record.restored = record.is_done
            case events.RunFinished():
                self.repeated_paths = []
                self.retained_paths = []
                self._get_or_create_record(event.path).error = event.error
                if event.status not in ("waiting", "interrupted"):
                    self.waits.open_waits.clear()
            case events.WaitStarted():
                self.waits.open_waits[event.path] = event
                record = self._get_or_create_record(event.path)
                record.last_wait = event
                record.has_consumed_input = True
            case events.WaitEnded():
                self.waits.open_waits.pop(event.path, None)

    def _get_or_create_record(self, path: str) -> TaskRecord:
        record = self.records.get(path)
        if record:
            return record
        missing_paths = [path]
        ancestor_path = _get_parent_path(path)
        while ancestor_path and ancestor_path not in self.records:
            missing_paths.append(ancestor_path)
            ancestor_path = _get_parent_path(ancestor_path)
        parent = self.records.get(ancestor_path)
        for missing_path in reversed(missing_paths):
            record = TaskRecord(missing_path, parent)
            self.records[missing_path] = record
            if parent:
                parent.children[missing_path] = record
            parent = record
        assert record
        return record

    def _apply_start(self, event: events.TaskStarted) -> None:
        record = self._get_or_create_record(event.path)
        record.kind = event.kind
        record.after = event.after
        record.fingerprint = event.fingerprint
        record.status = None
        record.error = None
        record.attempts = event.attempt
        record.on_resume = event.on_resume
        record.setting_changes = None
        record.loaded_tables = ()
        record.has_written = False
        record.has_added_rows = False
        record.has_consumed_input = False
        record.is_rolled_back = False
        record.is_retained = False
        self._sequence_number += 1
        record.sequence_number = self._sequence_number
        if event.transaction:
            self._uncommitted.setdefault(event.transaction, []).append(record)

    def _apply_finish(self, event: events.TaskFinished) -> None:
        record = self._get_or_create_record(event.path)
        record.kind = event.kind
        record.after = event.after
        record.status = event.status
        record.duration = event.duration
        record.counts = event.counts
        record.error = event.error
        record.restored = False
        record.absorbed = event.absorbed
        record.counted_up_to = event.counted_up_to
        self._sequence_number += 1
        record.sequence_number = self._sequence_number
        if record.last_wait and event.status in ("succeeded", "failed"):
            record.last_wait = None
        if event.writes:
            self._save_writes(record, event.writes)
        if event.transaction:
            self._uncommitted.setdefault(event.transaction, []).append(record)
        if record.is_done:
            record.redo_only = _NO_VARIABLES
            self._uncommitted.pop(event.path, None)

    def _record_effects(self, event: events.EffectsRecorded) -> None:
        record = self._get_or_create_record(event.path)
        record.has_written = event.has_written
        record.has_added_rows = event.has_added_rows
        record.loaded_tables = event.loaded_tables
        record.setting_changes = event.value
        self._has_finished_commit |= event.has_autocommitted

    def _record_inputs(self, event: events.InputsRecorded) -> None:
        value = _unwrap_value(event.value)
        if value is None:
            return
        listing, versions = value
        self.inputs = self.inputs or InputFiles(self.records)
        if listing:
            self.inputs.add_listing(event.path, FileListing(*listing))
        self.inputs.add_reads(event.path, versions)

    def _apply_decision(self, event: events.Decided) -> None:
        value = self.last_decided[event.key] if event.is_repeat else event.value
        if isinstance(value, list | dict | UnsavedValue):
            self.last_decided[event.key] = value
        if not isinstance(value, UnsavedValue):
            record = self._get_or_create_record(event.path)
            record.decisions[event.key] = value
            self._save_writes(record, event.writes)

    def _apply_absorption(self, failed: TaskRecord, counted_up_to: str) -> None:
        failed.absorbed = True
        failed.counted_up_to = counted_up_to
        ancestor = failed.parent
        while ancestor and ancestor.status == "failed":
            if any(map(_is_unabsorbed_failure, ancestor.children.values())):
                return
            ancestor.absorbed = True
            ancestor = ancestor.parent

    def _apply_commit(self, event: events.CommitFinished) -> None:
        started = self.pending_commits.pop(event.path)
        if event.committed:
            self._has_finished_commit |= bool(started.database or started.files or started.signals)
            record = self._get_or_create_record(event.path)
            record.status = "succeeded"
            record.error = None
            self._sequence_number += 1
            record.sequence_number = self._sequence_number
            if self.inputs and started.files:
                encoded_changes = _unwrap_value(started.files) or ()
                self.inputs.apply_commit(record, map(decode_change, encoded_changes))
            self._save_writes(record, started.writes)
            self._uncommitted.pop(event.path, None)

    def _save_writes(self, record: TaskRecord, writes: Iterable[events.Write]) -> None:
        for write in writes:
            if not isinstance(record.saved_writes, list):
                record.saved_writes = []
            record.saved_writes.append(self.writes.add(write))

    def _apply_override(self, record: TaskRecord, done: bool) -> None:
        if done:
            record.status = "succeeded"
            record.error = None
            record.absorbed = False
            record.on_resume = "restore"
            record.is_rolled_back = False
            for participants in self._uncommitted.values():
                participants[:] = [
                    participant
                    for participant in participants
                    if not is_within(participant.path, record.path)
                ]
            for descendant in record.walk():  # `--done` also accepts the failures inside it
                descendant.absorbed = True
                descendant.counted_up_to = None
        else:
            self._reopen_upward([record], None)
            root = self._get_or_create_record(record.path.partition("/")[0])
            root.status = None
            self._remove_handlers(root, except_event="pre_execute")
            self._remove_subtree(record)

    def reopen(self, path: str) -> None:
        """Mark the failed and uncommitted work under `path` to run in the next attempt."""
        root = self._get_or_create_record(path)
        failed = list(filter(_is_unabsorbed_failure, root.walk(enter_final_failures=False)))
        causes = [self.records.get(record.error.path) for record in failed if record.error]
        failed_causes = [cause for cause in causes if cause and cause.status == "failed"]
        self._reopen_upward(failed + failed_causes, root)
        if root.parent is None:
            # The root package has no finish event; its error is that of `RunFinished`.
            error_paths = [record.error.path for record in (root, *failed) if record.error]
            handler_prefix = f"{root.path}/{HANDLER_PREFIX}"
            if any(not error_path.startswith(handler_prefix) for error_path in error_paths):
                self._remove_handlers(root, except_event="pre_execute")
        root.error = None
        for owner in [path for path in self._uncommitted if is_within(path, root.path)]:
            self._roll_back(self._uncommitted.pop(owner))
        self._reopen_unsaved(root)
        self._count_tolerated(root)

    def _reopen_upward(self, records: list[TaskRecord], root: TaskRecord | None) -> None:
        """Reopen `records` and their ancestors below `root`, and remove handlers and followers.

        `root` is None for `--redo`, which also removes the followers of an earlier outcome.
        """
        reopened: dict[TaskRecord, None] = {}
        for record in records:
            is_parent_of_handler = False
            ancestor = record
            while ancestor.parent and ancestor is not root and ancestor not in reopened:
                # A handler's failure does not undo the task whose event it handled.
                if not is_parent_of_handler:
                    reopened[ancestor] = None
                is_parent_of_handler = ancestor.is_handler
                ancestor = ancestor.parent
        for parent in {record.parent for record in reopened if record.parent}:
            sources = [record for record in parent.children.values() if record in reopened]
            self._remove_downstream(parent, sources, is_forced=root is None)
        for record in reopened:
            is_cause = record.error and record.error.path == record.path
            if record.status:
                self._remove_handlers(record, except_event=None if is_cause else "pre_execute")
            record.status = None
            record.decisions = {
                key: value
                for key, value in record.decisions.items()
                if not key.startswith(CONDITION_KEY_PREFIX)
            }

    def _remove_handlers(self, record: TaskRecord, *, except_event: str | None) -> None:
        for descendant in list(record.children.values()):
            if descendant.is_handler and not (except_event and except_event in descendant.name):
                self._remove_subtree(descendant)

    def _remove_downstream(
        self, parent: TaskRecord, sources: list[TaskRecord], *, is_forced: bool
    ) -> None:
        followers: dict[str, list[TaskRecord]] = {}
        for record in parent.children.values():
            for name in record.after:
                followers.setdefault(name, []).append(record)
        affected: list[TaskRecord] = []
        while sources:
            source = sources.pop()
            for follower in followers.pop(source.name, ()):
                # An older follower ran after an earlier success that was rolled back or repeated.
                if (
                    is_forced
                    or follower.sequence_number > source.sequence_number
                    or follower.is_retained
                ):
                    sources.append(follower)
                    affected.append(follower)
        if is_forced:
            for record in affected:
                self._remove_subtree(record)
        else:
            self._remove_repeatable(list(dict.fromkeys(affected)))

    def _remove_repeatable(self, followers: list[TaskRecord]) -> None:
        plan = plan_followers(followers)
        self._preceding_loads |= plan.preceding_loads
        for record in plan.reopened:
            record.status = None
            record.is_retained = True
        for record in plan.retained:
            for descendant in record.walk():
                descendant.is_retained = True
            if record.status == "succeeded" and record.on_resume is None:
                self.retained_paths.append(record.path)
        for record in plan.repeated:
            for descendant in record.walk():
                if (
                    NOTE_KEY in descendant.decisions
                ):  # a repeated move reads it if its source is gone
                    self._removed_notes[descendant.path] = descendant.decisions[NOTE_KEY]
            self._remove_subtree(record)

    def _remove_subtree(self, root: TaskRecord) -> None:
        if self.records.get(root.path) is not root:
            return
        for record in root.walk():
            del self.records[record.path]
            if record.status == "succeeded" and not record.children:
                self.repeated_paths.append(record.path)
            for saved_write in record.saved_writes:
                self.writes.invalidate(saved_write)
                self.reverted_variables.add(saved_write.variable)
        if root.parent:
            del root.parent.children[root.path]

    def _roll_back(self, participants: list[TaskRecord]) -> None:
        """Reopen the `participants` of a transaction that did not commit.

        A loop retains its list if some of its work is still done. It always retains a list of
        files, so that a file that it moved is reported as missing instead of being skipped.
        """
        for record in participants:
            record.status = None
            self._remove_handlers(record, except_event=None)
        for record in participants:
            retained_keys = [NOTE_KEY, FILES_KEY]
            if ITEMS_KEY in record.decisions and any(
                descendant.is_done for descendant in record.walk()
            ):
                retained_keys.append(ITEMS_KEY)
            record.decisions = {
                key: value for key, value in record.decisions.items() if key in retained_keys
            }

    def _reopen_unsaved(self, root: TaskRecord) -> None:
        """Reopen the tasks under `root` whose variable writes are needed but were not stored."""
        for saved_write in [
            saved_write for record in root.walk() for saved_write in record.saved_writes
        ]:
            if saved_write.is_valid and isinstance(saved_write.value, UnsavedValue):
                is_needed = isinstance(self.writes.get_value(saved_write.variable)[0], UnsavedValue)
                self.writes.invalidate(saved_write)
                record = self.records.get(saved_write.writer)
                if is_needed and record and not self.get_finished_record(saved_write.variable[0]):
                    self.repeated_paths.append(record.path)
                    record.redo_only |= {saved_write.variable}
                    while record:
                        record.status = None
                        record = record.parent

    def _count_tolerated(self, root: TaskRecord) -> None:
        """Count the absorbed errors under `root` toward their containers' `max_errors`."""
        counted: dict[TaskRecord, list[Failure]] = {}
        for record in root.walk():
            record.tolerated = ()
            if record.is_final_failure and record.error and record.counted_up_to:
                ancestor = record.parent
                while ancestor and is_within(ancestor.path, record.counted_up_to):
                    errors = counted.setdefault(ancestor, [])
                    errors.append(record.error)
                    ancestor.tolerated = errors
                    if ancestor is root:
                        break
                    ancestor = ancestor.parent


def _is_unabsorbed_failure(record: TaskRecord) -> bool:
    return record.status == "failed" and not record.absorbed


def _unwrap_value(value: Any) -> Any:
    """Return the content of a stored value, or None if it could not be stored or decrypted."""
    content = value.value if isinstance(value, Secret) else value
    if isinstance(content, UnsavedValue):
        return None
    return content


def _get_parent_path(path: str) -> str:
    if path.endswith("]"):
        return path.rpartition("[")[0]
    return path.rpartition("/")[0]
