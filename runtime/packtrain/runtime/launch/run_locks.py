"""The locks that keep two runs from using the same job, earlier run or checkpoint."""

import hashlib
import json
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from packtrain.concurrency import ThreadPool
from packtrain.errors import OverlapError, RefusedError
from packtrain.state.file_locks import FileLock, LockHeldError
from packtrain.state.repository import StateRepository

_SORTED_JSON = json.JSONEncoder(sort_keys=True)


def compute_digest(value: Any) -> str:
    """Return a short, stable digest of the JSON-compatible `value`. It is stored; keep it."""
    return hashlib.sha256(_SORTED_JSON.encode(value).encode()).hexdigest()[:24]


class RunLocks:
    """Acquires locks for one run, which are released when `exit_stack` closes.

    Without a `repository` there is no lock directory, so jobs are locked in `running_jobs`, a set
    of identities that all runs of the runtime share.
    """

    def __init__(
        self,
        repository: StateRepository | None,
        running_jobs: set[str],
        threads: ThreadPool,
        exit_stack: AsyncExitStack,
    ) -> None:
        self._repository = repository
        self._running_jobs = running_jobs
        self._threads = threads
        self._exit_stack = exit_stack

    async def lock_job(self, identity: str) -> FileLock | None:
        """Lock the job `identity`, or raise OverlapError. Return its lock file's lock, if any."""
        message = "the job is already running"
        if self._repository:
            file = self._repository.lock_directory / f"job-{compute_digest(identity)}"
            return await self.lock_file(file, f"{message}; it is held", OverlapError)
        if identity in self._running_jobs:
            raise OverlapError(message)
        self._running_jobs.add(identity)
        self._exit_stack.callback(self._running_jobs.remove, identity)
        return None

    async def lock_file(
        self, file: Path, conflict_message: str, error_class: type[RefusedError] = RefusedError
    ) -> FileLock:
        """Lock `file`. If it is held, raise `error_class` with `conflict_message`."""
        try:
            lock = await self._threads.run(FileLock.acquire, file)
        except LockHeldError as error:
            if error.holder:
                conflict_message += f" by run {error.holder}"
            raise error_class(conflict_message) from None
        except OSError as error:
            raise RefusedError(f"cannot lock {file}: {error.strerror}") from None
        self._exit_stack.callback(lock.release)
        return lock
