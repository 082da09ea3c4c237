"""Detection of writes by other programs to a file whose deletion awaits a commit."""

import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

_TAIL_SIZE = 4096


class FileSnapshot(NamedTuple):
    """A regular file as it was when a task of a transaction deleted it."""

    path: Path
    status: os.stat_result
    tail_checksum: int | None

    @classmethod
    def take(cls, path: Path) -> Self | None:
        """Return a snapshot of `path`, or None if it is not an accessible regular file."""
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                return cls(path, status, _get_tail_checksum(path, status.st_size))
        return None

    def is_rewritten(self) -> bool:
        """True if the path now has another file, which the delete must not touch."""
        try:
            current = self.path.lstat()
        except OSError:
            return False
        before = self.status
        if (current.st_size, current.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        # A copy can preserve the modification time. Removing a hard link changes the ctime too.
        return current.st_ctime_ns != before.st_ctime_ns and current.st_nlink == before.st_nlink

    def is_appended(self) -> bool:
        """True if the file has grown and still has its old content, as far as its tail shows."""
        size = self.status.st_size
        with suppress(OSError):
            current = self.path.lstat()
            if size and current.st_size > size and os.path.samestat(current, self.status):
                return _get_tail_checksum(self.path, size) == self.tail_checksum
        return False


def _get_tail_checksum(path: Path, size: int) -> int | None:
    with suppress(PermissionError), path.open("rb") as stream:
        stream.seek(max(0, size - _TAIL_SIZE))
        return zlib.crc32(stream.read(min(size, _TAIL_SIZE)))
    return None
