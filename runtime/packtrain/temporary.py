"""Temporary directories that are removed even if their process is killed.

Each has a lock file, which its process keeps locked until it exits. Creating one removes its
siblings whose lock is free. For a single file use `tempfile.TemporaryFile`, which has no name.
"""

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
lazy import shutil
lazy import tempfile

from packtrain import system

_ROOT_NAME = re.compile(r"packtrain-[0-9a-f]{32}")
_LOCK_NAME = "lock"
_CONTENT_NAME = "content"


class TemporaryDirectory:
    """An empty private directory at `path`, under `parent` or the system's temporary directory.

    Use it as a context manager, which returns `path`, or call `close`. Both block.
    """

    def __init__(self, parent: Path | None = None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        remove_orphaned_directories(parent)
        self._descriptor: int | None = None
        # Another process can remove the root as an orphan before it is locked.
        while self._descriptor is None:
            self._root = parent / f"packtrain-{os.urandom(16).hex()}"
            self._root.mkdir(mode=0o700)
            self._descriptor = _acquire_lock(self._root, is_creator=True)
        self.path = self._root / _CONTENT_NAME
        try:
            self.path.mkdir()
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        """Remove the directory and its content. Further calls do nothing."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            _remove_and_unlock(self._root, descriptor)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()


def remove_orphaned_directories(parent: Path) -> None:
    """Remove the current user's temporary directories in `parent` whose process has exited."""
    names = []
    with suppress(OSError):  # a shared temporary directory may be writable but not readable
        names = os.listdir(parent)  # noqa: PTH208
    for name in filter(_ROOT_NAME.fullmatch, names):
        root = parent / name
        with suppress(OSError):
            if not _is_owned_directory(root):
                continue
            descriptor = _acquire_lock(root, is_creator=False)
            if descriptor is not None:
                _remove_and_unlock(root, descriptor)


def _is_owned_directory(path: Path) -> bool:
    status = path.lstat()
    is_owned = sys.platform == "win32" or status.st_uid == os.geteuid()
    return is_owned and stat.S_ISDIR(status.st_mode)


def _acquire_lock(root: Path, *, is_creator: bool) -> int | None:
    """Return the locked descriptor, or None if `root` is locked by another or was removed.

    On a file system without locks, only the creator of `root` gets the descriptor.
    """
    lock_file = root / _LOCK_NAME
    try:
        descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        return None
    try:
        is_locked = system.lock(descriptor, wait=False)
    except OSError:
        is_locked = is_creator
    with suppress(FileNotFoundError):
        if is_locked and os.path.samestat(os.fstat(descriptor), lock_file.stat()):
            return descriptor
    os.close(descriptor)
    return None


def _remove_and_unlock(root: Path, descriptor: int) -> None:
    shutil.rmtree(root / _CONTENT_NAME, ignore_errors=True)
    with suppress(OSError):
        (root / _LOCK_NAME).unlink()
    os.close(descriptor)
    with suppress(OSError):
        if sys.platform == "win32":  # an open file cannot be deleted there
            (root / _LOCK_NAME).unlink()
        root.rmdir()
