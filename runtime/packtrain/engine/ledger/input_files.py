"""Tracking of listed and read input files, so that a run never archives an unloaded file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from packtrain.contracts.context import FileListing, FileState
from packtrain.engine.ledger.record import UNFINISHED_STATUSES, TaskRecord, is_within
lazy from packtrain.file_changes import FileChange, FileVersion, Move

_DOWNLOAD_KINDS = ("transfer", "http")
_PROGRAM_KINDS = ("process", "python")
_REPORTING_KINDS = ("log", "mail")


class _Read(NamedTuple):
    version: FileVersion
    is_ambiguous: bool = False
    """The pass began with another version, which it may have loaded."""


class _Listing(NamedTuple):
    pattern: re.Pattern[str]
    is_recursive: bool
    sequence_number: int
    task_path: str


class InputFiles:
    """A fold over a run's reads, listings and commits. Files are keyed by their normalized path."""

    def __init__(self, records: Mapping[str, TaskRecord]) -> None:
        self._records = records
        self._task_reads: dict[str, dict[str, _Read]] = {}
        """For each file, the version that each task path read last."""
        self._pass_reads: dict[str, dict[str, _Read]] = {}
        self._listings: dict[str, dict[str, _Listing]] = {}
        """By directory and pattern, oldest first."""
        self._ancestors: set[str] = set()
        self._outputs: dict[str, int] = {}
        """The sequence number at which the run wrote each file, unless it has read it since."""
        self._removers: dict[str, str] = {}
        """The path of the task or transaction that moved or deleted each input."""
        self._sequence_number = 0

    def add_listing(self, task_path: str, listing: FileListing) -> None:
        """Record that the task `task_path` listed the files that `listing` covers."""
        self._sequence_number += 1
        listings = self._listings.setdefault(listing.directory, {})
        listings.pop(listing.pattern, None)
        listings[listing.pattern] = _Listing(
            re.compile(listing.pattern), listing.is_recursive, self._sequence_number, task_path
        )
        self._ancestors.add(listing.directory)
        self._ancestors.update(iterate_ancestors(listing.directory))

    def add_reads(self, reader_path: str, versions: Mapping[str, FileVersion]) -> None:
        """Record that the task or loop pass `reader_path` read `versions`, keyed by file."""
        is_pass = reader_path.endswith("]")
        reads_by_file = self._pass_reads if is_pass else self._task_reads
        for file, version in versions.items():
            reads = reads_by_file.setdefault(file, {})
            previous_read = reads.get(reader_path)
            is_ambiguous = False
            if (
                is_pass
                and previous_read
                and (previous_read.is_ambiguous or previous_read.version != version)
            ):
                is_ambiguous = _may_have_loaded(self._records.get(reader_path))
            reads[reader_path] = _Read(version, is_ambiguous)
            self._outputs.pop(file, None)
            self._removers.pop(file, None)
            self._ancestors.update(iterate_ancestors(file))

    def apply_commit(self, committer: TaskRecord, changes: Iterable[FileChange]) -> None:
        """Record the outputs written, and the inputs removed, by the `changes` of `committer`."""
        for change in changes:
            if change.written_path and self._is_output(committer, change, change.written_path):
                self._outputs[change.written_path] = self._sequence_number
            if change.removed_path:
                self._remove_input(committer, change.removed_path)

    def _is_output(self, committer: TaskRecord, change: FileChange, path: str) -> bool:
        """Return whether `change` makes `path` an output. A delivered file is an input."""
        if isinstance(change, Move):
            return self._was_read(change.source)
        listing = self._find_listing(path)
        loop = self._records.get(listing.task_path) if listing else None
        return committer.kind not in _DOWNLOAD_KINDS and not (loop and loop.is_retained)

    def _was_read(self, path: str) -> bool:
        return path in self._task_reads or path in self._pass_reads

    def _remove_input(self, committer: TaskRecord, path: str) -> None:
        self._outputs.pop(path, None)
        if not self._was_read(path):
            return
        self._removers[path] = committer.path
        for reader_path in (*self._task_reads.pop(path, ()), *self._pass_reads.pop(path, ())):
            if reader_path in self._records:
                self._records[reader_path].has_consumed_input = True

    def get_state(self, path: str, version: FileVersion | None, task_path: str) -> FileState | None:
        """Return why the task `task_path` must not move or delete `path` at `version`, or None."""
        if version == ():
            return "has_inputs" if self._may_contain_inputs(path) else None
        if path in self._removers and is_within(task_path, self._removers[path]):
            return "redelivered"
        if path in self._outputs:
            listing = self._find_listing(path)
            if listing is None or listing.sequence_number <= self._outputs[path]:
                return None
        # A task's read takes precedence over that of its enclosing loop pass.
        if path in self._task_reads:
            return self._get_state_from_tasks(self._task_reads[path], version)
        if path in self._pass_reads:
            return self._get_state_from_passes(self._pass_reads[path], version)
        if self._find_listing(path):
            return "unread"
        return None

    def _get_state_from_tasks(
        self, reads: Mapping[str, _Read], version: FileVersion | None
    ) -> FileState | None:
        reader_paths = [path for path, read in reads.items() if read.version == version]
        if not reader_paths:
            return "changed"
        readers = [self._records[path] for path in reader_paths if path in self._records]
        unsuccessful = [reader for reader in readers if not reader.has_durable_success]
        if readers and not unsuccessful:
            return None
        has_loaded = any(reader.has_durable_success and reader.has_written for reader in readers)
        if has_loaded and all(reader.is_final_failure for reader in unsuccessful):
            return "ambiguous"
        return "unread"

    def _get_state_from_passes(
        self, reads: Mapping[str, _Read], version: FileVersion | None
    ) -> FileState | None:
        """Return the state according to the last loop pass in `reads` that read `version`."""
        for pass_path, read in reversed(list(reads.items())):
            record = self._records.get(pass_path)
            if read.version != version or record is None:
                continue
            failures = [
                descendant
                for descendant in record.walk()
                if descendant.status == "failed" and descendant.kind not in _REPORTING_KINDS
            ]
            if record.is_rolled_back or record.status in UNFINISHED_STATUSES:
                return "unread"
            if not failures:
                return "ambiguous" if read.is_ambiguous else None
            is_final = all(failure.absorbed for failure in failures)
            if is_final and _may_have_loaded(record):
                return "ambiguous"
            return "unread"
        return "unread"

    def _find_listing(self, path: str) -> _Listing | None:
        """Return the latest listing that covers `path` in the nearest directory that has one."""
        for directory in iterate_ancestors(path):
            relative_path = path[len(directory) :].lstrip("/" + os.sep)
            for listing in reversed(self._listings.get(directory, {}).values()):
                if listing.pattern.match(relative_path):
                    return listing
        return None

    def _may_contain_inputs(self, directory: str) -> bool:
        return directory in self._ancestors or any(
            listing.is_recursive
            for ancestor in iterate_ancestors(directory)
            for listing in self._listings.get(ancestor, {}).values()
        )


def _may_have_loaded(pass_record: TaskRecord | None) -> bool:
    """Return whether a successful task in `pass_record` may have loaded the pass's file.

    Only a flow reports its reads, so every task that wrote data or ran a program counts.
    """
    return pass_record is not None and any(
        record.has_durable_success and (record.has_written or record.kind in _PROGRAM_KINDS)
        for record in pass_record.walk()
    )


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the directories that contain `path`, nearest first."""
    while (parent := os.path.dirname(path)) != path:  # noqa: PTH120 (four times as fast)
        yield parent
        path = parent
