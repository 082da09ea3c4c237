"""Checks that a source file is complete and stays unchanged while it is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packtrain.errors import TaskError
from packtrain.file_changes import FileVersion, get_status_version
from packtrain.open_files import is_open_for_writing

_HINT = "wait for it with a 'wait' task, or set live: true to read a file that is still growing"


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file, with its `status` from before the first byte was read."""

    path: Path
    normalized_path: str
    status: os.stat_result

    @property
    def version(self) -> FileVersion:
        return get_status_version(self.status)

    @contextmanager
    def guard_read(self) -> Iterator[None]:
        """Raise if another process is writing the file, or if it changes before the block ends."""
        self._ensure_unchanged()
        if is_open_for_writing(self.path, include_current_process=False):
            raise TaskError(f"{self.path} is open for writing by another process; {_HINT}")
        try:
            yield
        except TaskError, OSError:
            self._ensure_unchanged()  # a parse error may be caused by the change
            raise
        self._ensure_unchanged()

    def _ensure_unchanged(self) -> None:
        """Raise if the file was modified, replaced or removed since `status` was taken."""
        try:
            current = self.path.stat()
        except FileNotFoundError:
            raise TaskError(f"{self.path} was removed while it was read") from None
        if current.st_size != self.status.st_size:
            change = f"its size went from {self.status.st_size:,} to {current.st_size:,} bytes"
        elif not os.path.samestat(current, self.status):
            change = "it was replaced"
        elif current.st_mtime_ns != self.status.st_mtime_ns:
            change = "it was modified"
        else:
            return
        raise TaskError(f"{self.path} changed while it was read: {change}; {_HINT}")
