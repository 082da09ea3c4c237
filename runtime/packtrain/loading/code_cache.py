"""Sharing a project's imported modules between runs, for as long as its Python is unchanged."""

import threading
from pathlib import Path
from weakref import WeakSet

from packtrain.loading.project_importer import ProjectCode
from packtrain.loading.python_sources import PythonSources


class CodeCache:
    """The latest modules of each project directory, and the older ones that are still in use."""

    def __init__(self) -> None:
        self._latest: dict[Path, ProjectCode] = {}
        self._users: dict[ProjectCode, WeakSet[object]] = {}
        self._lock = threading.Lock()

    def get_latest(self, directory: Path) -> ProjectCode | None:
        """Return the most recently installed modules of `directory`, without checking for edits."""
        return self._latest.get(directory)

    def acquire(self, directory: Path, user: object) -> ProjectCode:
        """Return the modules of the files now in `directory`, valid while `user` exists. Blocks."""
        with self._lock:
            code = self._latest.get(directory)
            if code is None or not code.sources.is_current():
                required_paths = code.sources.files if code else ()
                sources = PythonSources(directory, required_paths)
                if code and sources.files == code.sources.files:
                    code.sources = sources
                else:
                    code = self.install(directory, sources)
            self._users[code].add(user)
            self._close_unused()
            return code

    def install(self, directory: Path, sources: PythonSources) -> ProjectCode:
        """Make `sources` the latest snapshot of `directory`, and return its modules."""
        code = ProjectCode(directory, sources)
        self._latest[directory] = code
        self._users[code] = WeakSet()
        return code

    def close(self) -> None:
        """Remove all the cached modules from `sys.modules`."""
        self._latest.clear()
        while self._users:
            self._users.popitem()[0].close()

    def _close_unused(self) -> None:
        for code in self._users.keys() - self._latest.values():
            if not self._users[code]:
                del self._users[code]
                code.close()
