"""Lock files. The OS releases a lock when its process dies, so a free lock proves that it did."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from packtrain import system

# `is_locked` acquires the lock briefly, so one failed attempt does not prove that it has a holder.
_MAX_ATTEMPTS = 10
_RETRY_INTERVAL = 0.005
_MAX_HOLDER_SIZE = 100


class LockHeldError(Exception):
    """The lock is held elsewhere. `holder` is the name in the lock file, and may be empty."""

    def __init__(self, holder: str) -> None:
        self.holder = holder


class FileLock:
    """An acquired exclusive lock on a file, which exists only while the lock is held."""

    def __init__(self, file: Path, descriptor: int) -> None:
        self._file = file
        self._descriptor = descriptor

    @classmethod
    def acquire(cls, file: Path) -> Self:
        """Create and lock `file`, or raise LockHeldError. This blocks for up to about 50 ms."""
        file.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(_MAX_ATTEMPTS):
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
            # The previous holder may have unlinked the file after it was opened here.
            with suppress(FileNotFoundError):
                is_acquired = system.lock(descriptor, wait=False)
                if is_acquired and os.path.samestat(os.fstat(descriptor), file.stat()):
                    return cls(file, descriptor)
            holder = os.read(descriptor, _MAX_HOLDER_SIZE).decode(errors="replace")
            os.close(descriptor)
            time.sleep(_RETRY_INTERVAL)
        raise LockHeldError(holder)

    def write_holder(self, holder: str) -> None:
        """Store the name `holder` in the file, for the error that other processes report."""
        with suppress(OSError):  # on a full disk the lock is still valid, without the name
            os.ftruncate(self._descriptor, 0)
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            os.write(self._descriptor, holder.encode())

    def release(self) -> None:
        """Remove the file and release the lock."""
        with suppress(OSError):
            self._file.unlink()
        os.close(self._descriptor)


def is_locked(file: Path) -> bool:
    """Return True if a live process holds `file`. Remove the file if its process has died."""
    try:
        descriptor = os.open(file, os.O_RDWR)
    except FileNotFoundError:
        return False
    try:
        if not system.lock(descriptor, wait=False):
            return file.exists()
        with suppress(OSError):
            file.unlink()
        return False
    finally:
        os.close(descriptor)
