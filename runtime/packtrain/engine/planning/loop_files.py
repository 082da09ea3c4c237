"""The files of a `foreach` loop, recorded as inputs of the run."""

import re
from pathlib import Path

from packtrain.contracts import FileListing
from packtrain.engine.commit.staged_files import DEFERRAL_HINT, StagedFiles
from packtrain.engine.frame import Frame
from packtrain.engine.planning.file_listing import (
    describe_linked_directories,
    describe_listing,
    list_matching_files,
)
from packtrain.engine.task_files import record_inputs
from packtrain.errors import TaskError
from packtrain.file_changes import FileVersion, Move, get_file_version, normalize_path
from packtrain.model.path_mapping import PathResolver


async def list_files(frame: Frame, pattern: str) -> list[str]:
    """Return the files that match `pattern`, without those that the transaction removes."""
    run = frame.run
    locator = run.get_locator(frame.package.project)
    listing = await run.threads.run(describe_listing, locator, pattern)
    files = await run.threads.run(list_matching_files, locator, pattern)
    staged_files = frame.transaction.files if frame.transaction else None
    if staged_files:
        _reject_pending_matches(staged_files, listing, pattern)
        files = await run.threads.run(_exclude_removed, locator, files, staged_files)
    record_inputs(frame, frame.path, {}, listing)
    if listing.is_recursive:
        linked_listings = await run.threads.run(
            describe_linked_directories, locator, pattern, files
        )
        for linked_listing in linked_listings:
            record_inputs(frame, frame.path, {}, linked_listing)
    return files


def _reject_pending_matches(staged_files: StagedFiles, listing: FileListing, pattern: str) -> None:
    for path in staged_files.written_paths:
        if not isinstance(staged_files.get_write(path), Move):
            continue
        if Path(path).is_relative_to(listing.directory):
            relative_path = str(Path(path).relative_to(listing.directory))
            if re.match(listing.pattern, relative_path):
                raise TaskError(f"cannot list {pattern}, where {path} is moved to: {DEFERRAL_HINT}")


def _exclude_removed(
    locator: PathResolver, files: list[str], staged_files: StagedFiles
) -> list[str]:
    return [
        file for file in files if not staged_files.get_removal(normalize_path(locator.locate(file)))
    ]


async def record_pass_input(loop_frame: Frame, pass_number: int, file: str) -> None:
    """Record the version of `file` that a pass starts, or is resumed, with."""
    run = loop_frame.run
    pass_path = f"{loop_frame.path}[{pass_number}]"
    if run.ledger.get_finished_record(pass_path):
        return
    locator = run.get_locator(loop_frame.package.project)
    versions = await run.threads.run(_get_versions, locator, file)
    record_inputs(loop_frame, pass_path, versions, None)


def _get_versions(locator: PathResolver, file: str | Path) -> dict[str, FileVersion]:
    path = locator.locate(file)
    version = get_file_version(path, follow_symlinks=True)
    return {} if version is None else {normalize_path(path): version}
