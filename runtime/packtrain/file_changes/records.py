"""Serialization of file changes for the journal."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from packtrain.file_changes.base import FileChange
from packtrain.file_changes.moves import Delete, MakeDirectory, Move
from packtrain.file_changes.write_ahead import WriteAheadRecord
from packtrain.file_changes.writes import Append, Merge, Replace

_CLASSES: Mapping[str, Any] = frozendict(
    {cls.type_name: cls for cls in (Append, Delete, MakeDirectory, Merge, Move, Replace)}
)


def encode_change(change: FileChange) -> dict[str, Any]:
    """Return the fields of `change`, with its `type_name` under the key "type"."""
    values = {field.name: getattr(change, field.name) for field in fields(change)}  # type: ignore[arg-type]
    return {"type": change.type_name, **values}


def decode_change(record: Mapping[str, Any] | Sequence[Any]) -> FileChange:
    """Return the change that the journal's `record` describes.

    Release 0.1.0 stored a tuple for each file, and had only appends and replacements.
    """
    if isinstance(record, Mapping):
        values = dict(record)
        change: FileChange = _CLASSES[values.pop("type")](**values)
        return change
    staged, target, is_append, header_size, is_first = record
    if is_append:
        return Append(staged, target, header_size, is_first)
    return Replace(staged, target)


def complete_legacy_appends(records: Sequence[Any]) -> None:
    """Complete the appends in `records` that release 0.1.0 began. Call it before any commit."""
    for change, pending_file in _find_legacy_appends(records):
        offset = int(pending_file.name.rpartition(".at")[2])
        with WriteAheadRecord(Path(change.target)).acquire() as record:
            record.append(pending_file, change.header_size, offset)


def _find_legacy_appends(records: Sequence[Any]) -> Iterator[tuple[Append, Path]]:
    """Yield each partial legacy append in `records`, with its file `<staged>.at<offset>`.

    Release 0.1.0 renamed the staged file to that name when it began the append.
    """
    for record in records:
        change = decode_change(record)
        if isinstance(change, Append) and not isinstance(record, Mapping):
            staged = Path(change.staged)
            for pending_file in staged.parent.glob(f"{glob.escape(staged.name)}.at*"):
                yield change, pending_file
