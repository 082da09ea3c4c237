"""A snapshot of a project's Python files, so that an edit cannot change a run in progress."""

import os
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

type _Signature = tuple[int, int, int, int] | None

# The directory of a standalone package can be any directory. Modules beyond these limits are read
# when they are first imported.
_MAX_DIRECTORY_COUNT = 500
_MAX_TOTAL_SIZE = 16 << 20
# A second write within the resolution of the file system's timestamps leaves them unchanged.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000


class PythonSources:
    """The importable files under `directory`, as they were when this was created. Blocks.

    `required_paths` are included even if they are beyond the limits of the scan.
    """

    def __init__(self, directory: Path, required_paths: Iterable[str] = ()) -> None:
        self._directory = directory
        self._created_ns = time.time_ns()
        self._signatures: dict[str, _Signature] = {}
        self._files: dict[str, bytes] = {}
        self._total_size = 0
        pending = deque([directory])
        for _ in range(_MAX_DIRECTORY_COUNT):
            if not pending:
                break
            with suppress(OSError):
                pending += self._scan_directory(pending.popleft())
        for relative_path in list(required_paths):
            with suppress(OSError):
                self.add_file(directory / relative_path)

    @property
    def files(self) -> Mapping[str, bytes]:
        """The content of each file, by its POSIX path relative to the directory."""
        return self._files

    def add_file(self, file: Path) -> bytes:
        """Return the content of `file` in the snapshot, adding it first if it is missing."""
        relative_path = file.relative_to(self._directory).as_posix()
        if relative_path not in self._files:
            self._signatures[str(file)] = _get_signature(str(file))
            self._files[relative_path] = file.read_bytes()
        return self._files[relative_path]

    def is_current(self) -> bool:
        """Return True if timestamps prove that no file was added, changed or removed."""
        reliable_before_ns = self._created_ns - _TIMESTAMP_RESOLUTION_NS
        for path, signature in list(self._signatures.items()):
            if signature != _get_signature(path):
                return False
            if signature and signature[0] > reliable_before_ns:
                return False
        return True

    def _scan_directory(self, directory: Path) -> list[Path]:
        """Add the modules in `directory`, and return its subdirectories that may contain more."""
        self._signatures[str(directory)] = _get_signature(str(directory))
        with os.scandir(directory) as iterator:
            entries = {entry.name: entry for entry in iterator}
        module_names = sorted(name for name in entries if name.endswith(".py"))
        is_data_directory = directory.parent == self._directory and not module_names
        if directory != self._directory and (is_data_directory or "pyvenv.cfg" in entries):
            return []
        for name in module_names:
            with suppress(OSError):
                size = entries[name].stat().st_size
                if entries[name].is_file() and self._total_size + size <= _MAX_TOTAL_SIZE:
                    self._total_size += size
                    self.add_file(directory / name)
        names = sorted(name for name in entries if name.isidentifier() and name != "__pycache__")
        return [directory / name for name in names if entries[name].is_dir()]


def _get_signature(path: str) -> _Signature:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
