"""The write-ahead record of a file that several tasks, runs or processes append to.

Two hidden files with fixed names lie beside the target while it is written. The intent file is the
lock, and describes the write. The data file is the staged content: renaming the staged file to it
is the point after which the write will be completed, by whichever writer next takes the lock. So
no writer ever appends after half of another's rows.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, Self

from packtrain import system
from packtrain.errors import TaskError

_CHUNK_SIZE = 1 << 20


class WriteAheadRecord:
    """The write in progress on `target`. Use it through `acquire`."""

    def __init__(self, target: Path) -> None:
        digest = hashlib.blake2s(os.fsencode(target.name), digest_size=4).hexdigest()
        prefix = f".{target.name[:40]}.{digest}"
        self._target = target
        self._intent_file = target.with_name(f"{prefix}.intent")
        self._data_file = target.with_name(f"{prefix}.pending")

    @property
    def is_incomplete(self) -> bool:
        """True if a write has begun and not ended."""
        return self._data_file.exists()

    @contextmanager
    def acquire(self) -> Iterator[Self]:
        """Lock the target, and complete a write that a crash or an I/O error interrupted."""
        with self._lock_intent_file() as self._intent_stream:
            try:
                self._complete()
                yield self
            finally:
                if not self.is_incomplete:
                    with suppress(PermissionError):  # Windows cannot delete an open file
                        self._intent_file.unlink()

    def append(self, staged: Path, header_size: int, offset: int | None = None) -> None:
        """Append `staged`, without its first `header_size` bytes unless the target is empty.

        `offset` is where an earlier attempt began to write it.
        """
        if offset is None:
            offset = self._target.stat().st_size if self._target.exists() else 0
        self._begin(staged, {"offset": offset, "header_size": header_size})
        self._complete()

    def replace(self, staged: Path, consumed_files: Sequence[str]) -> None:
        """Replace the target with `staged` and delete `consumed_files`, as one step."""
        self._begin(staged, {"consumed": [Path(file).name for file in consumed_files]})
        self._complete()

    @contextmanager
    def _lock_intent_file(self) -> Iterator[BinaryIO]:
        while True:
            with self._intent_file.open("a+b", 0) as stream:
                system.lock(stream.fileno())
                if os.fstat(stream.fileno()).st_nlink:  # or else the last owner has deleted it
                    yield stream
                    return

    def _begin(self, staged: Path, intent: dict[str, object]) -> None:
        self._intent_stream.truncate(0)
        _write_all(self._intent_stream, json.dumps(intent).encode())
        os.fsync(self._intent_stream.fileno())
        system.sync_directory(self._target.parent)
        staged.replace(self._data_file)
        system.sync_directory(self._target.parent)

    def _complete(self) -> None:
        if not self.is_incomplete:
            return
        self._intent_stream.seek(0)
        try:
            intent = json.loads(self._intent_stream.read())
        except ValueError:
            raise self._create_conflict_error(f"{self._intent_file} is lost") from None
        if "consumed" in intent:
            for name in intent["consumed"]:
                self._target.with_name(name).unlink(missing_ok=True)
            system.sync_directory(self._target.parent)
            replace_file(self._data_file, self._target)
        else:
            self._complete_append(intent["offset"], intent["header_size"])
        system.sync_directory(self._target.parent)

    def _complete_append(self, offset: int, header_size: int) -> None:
        with self._target.open("a+b", 0) as output, self._data_file.open("rb") as data:
            system.lock(output.fileno())
            data.seek(header_size if offset else 0)
            if not self._skip_written_bytes(data, output, offset):
                offset = output.seek(0, os.SEEK_END)
                data.seek(header_size if offset else 0)
                self._begin(self._data_file, {"offset": offset, "header_size": header_size})
            end = output.seek(0, os.SEEK_END)
            try:
                while chunk := data.read(_CHUNK_SIZE):
                    _write_all(output, chunk)
                os.fsync(output.fileno())
            except OSError:  # a full disk must not leave half a row for readers
                output.truncate(end)
                raise
        self._data_file.unlink()

    def _skip_written_bytes(self, data: BufferedReader, output: BinaryIO, offset: int) -> bool:
        """Advance `data` past what `output` has from `offset` on.

        Return False if another program has truncated the target, or appended to it, before any
        row was written. Raise if it has appended after some of the rows.
        """
        if offset > output.seek(0, os.SEEK_END):
            return False
        output.seek(offset)
        has_written_rows = False
        while actual := output.read(_CHUNK_SIZE):
            expected = data.read(len(actual))
            if not actual.startswith(expected):
                header_line_count = 1 if offset == 0 else 0
                if has_written_rows or _count_equal_lines(actual, expected) > header_line_count:
                    reason = f"another program wrote after the part that begins at byte {offset}"
                    raise self._create_conflict_error(reason)
                return False
            if len(expected) < len(actual):
                break
            has_written_rows = True
        return True

    def _create_conflict_error(self, reason: str) -> TaskError:
        return TaskError(
            f"cannot complete an interrupted append to {self._target}: {reason}. Add the missing "
            f"rows from {self._data_file} to it, then delete that file"
        )


def replace_file(staged: Path, target: Path) -> None:
    """Rename `staged` to `target`, which keeps its permissions."""
    if target.exists():
        shutil.copymode(target, staged)
    staged.replace(target)


def _write_all(stream: BinaryIO, content: bytes) -> None:
    """Write all of `content` to the unbuffered `stream`, which may accept only part per call."""
    remaining = memoryview(content)
    while remaining:
        remaining = remaining[stream.write(remaining) :]


def _count_equal_lines(first: bytes, second: bytes) -> int:
    """Return how many lines at the start of `first` and `second` are the same."""
    line_pairs = zip(first.splitlines(True), second.splitlines(True), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], line_pairs))
