"""Copying files and directories to staged paths, from which a commit renames them."""

import os
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from packtrain import TaskError, system
from packtrain_tasks.file.selection import Entry

CHUNK_SIZE = 1 << 20


class Copier:
    """Copies trees of files. Its methods block, and raise `InterruptedError` soon after `stop`."""

    def __init__(self) -> None:
        self._stop_event = threading.Event()

    def stop(self) -> None:
        """Interrupt a method that is running in another thread."""
        self._stop_event.set()

    def raise_if_stopped(self) -> None:
        if self._stop_event.is_set():
            raise InterruptedError

    def copy_all(self, pairs: Sequence[tuple[Entry, Path]]) -> list[Entry]:
        """Durably copy each source in `pairs` to its path. Return the entries, children first.

        All files are written before any is flushed, which is far faster for small files.
        """
        copied = [item for source, copy in pairs for item in self._copy_tree(source, copy)]
        for source, copy in copied:
            self.raise_if_stopped()
            _flush_copy(source, copy)
        for directory in {copy.parent for _, copy in pairs}:
            system.sync_directory(directory)
        return [source for source, _ in copied]

    def has_same_content(self, source: Entry, target: Path) -> bool:
        """Return True if `source` and `target` are equal files, or links to the same path."""
        if source.path.is_symlink() and target.is_symlink():
            return source.path.readlink() == target.readlink()
        target_status = target.lstat()
        are_files = stat.S_ISREG(source.status.st_mode) and stat.S_ISREG(target_status.st_mode)
        if not are_files or source.status.st_size != target_status.st_size:
            return False
        with source.path.open("rb") as source_stream, target.open("rb") as target_stream:
            while (chunk := source_stream.read(CHUNK_SIZE)) == target_stream.read(CHUNK_SIZE):
                self.raise_if_stopped()
                if not chunk:
                    return True
        return False

    def _copy_tree(self, source: Entry, copy: Path) -> Iterator[tuple[Entry, Path]]:
        self.raise_if_stopped()
        mode = source.status.st_mode
        if stat.S_ISLNK(mode):
            copy.symlink_to(source.path.readlink())
        elif stat.S_ISDIR(mode):
            copy.mkdir(exist_ok=True)
            with suppress(PermissionError):
                copy.chmod(0o700)
            for child in source.path.iterdir():
                yield from self._copy_tree(Entry(child, child.lstat(), None), copy / child.name)
        elif stat.S_ISREG(mode):
            self._copy_file(source, copy)
        else:
            raise TaskError(f"{source.path} is not a file, a directory or a link")
        yield source, copy

    def _copy_file(self, source: Entry, copy: Path) -> None:
        open_private = partial(os.open, mode=0o600)
        read_size = min(source.status.st_size + 4096, CHUNK_SIZE)
        with source.path.open("rb", 0) as reader, open(copy, "xb", opener=open_private) as writer:
            while chunk := reader.read(read_size):
                self.raise_if_stopped()
                writer.write(chunk)
        if Entry(source.path, source.path.lstat(), None).version != source.version:
            raise TaskError(
                f"{source.path} changed while it was copied; wait for it with 'stable_for'"
            )


def _flush_copy(source: Entry, copy: Path) -> None:
    if source.is_directory:
        _copy_attributes(source.path, copy)
        system.sync_directory(copy)
    elif stat.S_ISREG(source.status.st_mode):
        with copy.open("ab", 0) as stream:
            _copy_attributes(source.path, copy)
            os.fsync(stream.fileno())


def _copy_attributes(source: Path, copy: Path) -> None:
    with suppress(PermissionError):  # a network share may support neither modes nor times
        shutil.copystat(source, copy)
