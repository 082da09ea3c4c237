"""Finding the files of one trigger that have stopped changing. Everything here blocks."""

import os
import time
from contextlib import suppress
from pathlib import Path

from packtrain.engine.planning.file_listing import list_matching_files, split_pattern
from packtrain.model import PathResolver
from packtrain.open_files import is_open_for_writing
from packtrain.state.coordination.triggers import FileStatus

FULL_SCAN_INTERVAL = 30.0
"""The seconds after which a directory is scanned although its modification time is unchanged."""

_TIMESTAMP_RESOLUTION_NS = 3_000_000_000  # FAT has two seconds


class FileScanner:
    """Watches the files that match `pattern`, which `locator` resolves.

    A file is stable once it has not changed for `stable_seconds`, and no process writes it.
    """

    def __init__(self, locator: PathResolver, pattern: str, stable_seconds: float) -> None:
        self.files: dict[str, FileStatus] = {}
        """The matches of the last scan."""
        self.has_unstable_files = False
        self._locator = locator
        self._pattern = pattern
        self._stable_seconds = stable_seconds
        self._first_seen_times: dict[str, float] = {}
        """When a scan first saw each file with its current status."""
        self._unchanged_directory: tuple[Path, int] | None = None
        """The only directory of the pattern, and its modification time before the last scan."""
        self._scan_time = 0.0

    def needs_scan(self) -> bool:
        """Return False if no file can have arrived since the last scan. This is one `stat`."""
        if self._unchanged_directory is None or self.has_unstable_files:
            return True
        if time.monotonic() - self._scan_time > FULL_SCAN_INTERVAL:
            return True  # rewriting a file in place does not modify its directory
        directory, mtime_ns = self._unchanged_directory
        try:
            return directory.stat().st_mtime_ns != mtime_ns
        except OSError:
            return True

    def scan_files(self) -> None:
        """Update `files`. Raise OSError or PacktrainError if the directory cannot be read."""
        self._unchanged_directory = None
        self._scan_time = time.monotonic()
        prefix, parts = split_pattern(self._locator, self._pattern)
        directory = self._locator.locate(prefix or ".")
        mtime_ns = directory.stat().st_mtime_ns
        os.scandir(directory).close()  # glob treats an unreadable directory as empty
        files = {}
        for path in list_matching_files(self._locator, self._pattern):
            with suppress(FileNotFoundError):
                status = self._locator.locate(path).stat()
                files[path] = FileStatus(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        now = time.monotonic()
        self._first_seen_times = {
            path: self._first_seen_times[path] if self.files.get(path) == status else now
            for path, status in files.items()
        }
        self.files = files
        # A change within the timestamp's resolution would not alter it again.
        is_timestamp_final = time.time_ns() - mtime_ns > _TIMESTAMP_RESOLUTION_NS
        if is_timestamp_final and len(parts) == 1 and "**" not in parts:
            self._unchanged_directory = (directory, mtime_ns)

    def is_stable(self, path: str) -> bool:
        """Return True if `path`, one of `files`, is complete.

        Its timestamps are not trusted for this, since a file server's clock may be behind.
        """
        unchanged_seconds = max(self._scan_time - self._first_seen_times[path], 0)
        if unchanged_seconds < self._stable_seconds:
            return False
        try:
            file = self._locator.locate(path)
            if is_open_for_writing(file, include_current_process=True):
                return False
            status = file.stat()  # a writer may have closed it since the scan
        except FileNotFoundError:
            return False
        return self.files[path] == (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
