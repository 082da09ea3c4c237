"""Polling the file triggers of all jobs, and storing each arrival as an occurrence."""

from collections.abc import Mapping
from dataclasses import dataclass

import anyio

from packtrain.concurrency import run_in_thread
from packtrain.daemon.background_tasks import log_errors, run_with_single_cancel
from packtrain.daemon.scheduling.job_scheduler import JobScheduler
from packtrain.daemon.scheduling.triggers.file_scanner import FileScanner
from packtrain.errors import PacktrainError
from packtrain.log import get_logger
from packtrain.model import PathResolver, Project
from packtrain.model.trigger import Trigger
from packtrain.runtime.request import get_default_env
from packtrain.state.coordination.triggers import FileStatus, KnownFile, TriggerStore

_POLL_SECONDS = 1.0


@dataclass(eq=False)
class _WatchedJob:
    """The scanners of the job `identity` of `project`, by trigger key."""

    identity: str
    project: Project
    scanners: dict[str, FileScanner]
    known_files: dict[str, KnownFile] | None = None
    """None until they are read from the state file, and after a write that may have failed."""
    error: str | None = None
    """Why the last scan failed. It is logged once."""


class FileWatcher:
    """Watches the file triggers of the owned jobs in `job_schedulers`, and writes to `store`."""

    def __init__(self, store: TriggerStore, job_schedulers: Mapping[str, JobScheduler]) -> None:
        self._store = store
        self._job_schedulers = job_schedulers
        self._jobs: dict[str, _WatchedJob] = {}
        self._lock = anyio.Lock()

    async def run(self) -> None:
        """Poll until cancelled."""
        while True:
            with log_errors("cannot poll the file triggers"):
                await run_with_single_cancel(self.poll_directories())
            await anyio.sleep(_POLL_SECONDS)

    async def poll_directories(self) -> None:
        """Scan the directories that may have changed, and store the files that have arrived."""
        async with self._lock:
            self._update_jobs()
            jobs = [job for job in self._jobs.values() if job.scanners]
            if not jobs:
                return
            for job in await run_in_thread(_scan_changed_jobs, jobs):
                # A scan reports a change once, so an error must not skip the other jobs.
                with log_errors("cannot store the arrived files", job=job.identity):
                    await self._store_changes(job)

    def _update_jobs(self) -> None:
        jobs = {}
        for identity, job_scheduler in self._job_schedulers.items():
            if not job_scheduler.is_owned:
                continue
            project = job_scheduler.resumer.project
            job = self._jobs.get(identity)
            if job is None or job.project is not project:
                scanners = _create_scanners(project, job_scheduler.job.triggers)
                job = _WatchedJob(identity, project, scanners)
            jobs[identity] = job
        self._jobs = jobs

    async def _store_changes(self, job: _WatchedJob) -> None:
        known_files = job.known_files
        job.known_files = None
        if known_files is None:
            known_files = await self._store.list_known_files(job.identity)
        for key, scanner in job.scanners.items():
            new_paths = [
                path
                for path, status in scanner.files.items()
                if _is_new(status, known_files.get(path))
            ]
            arrived_files = {}
            if new_paths:
                arrived_files = await run_in_thread(_select_stable_files, scanner, new_paths)
            scanner.has_unstable_files = len(arrived_files) < len(new_paths)
            if arrived_files:
                await self._store.add_files(job.identity, key, arrived_files)
                known_files |= {
                    path: KnownFile(status, False) for path, status in arrived_files.items()
                }
        if job.error is None:
            await self._store_removals(job, known_files)
        job.known_files = known_files

    async def _store_removals(self, job: _WatchedJob, known_files: dict[str, KnownFile]) -> None:
        statuses = {
            path: status
            for scanner in job.scanners.values()
            for path, status in scanner.files.items()
        }
        removed_paths = []
        restored_paths = []  # unchanged after an outage of their file system
        for path, known_file in known_files.items():
            if path not in statuses and not known_file.is_removed:
                removed_paths.append(path)
            elif known_file.is_removed and statuses.get(path) == known_file.status:
                restored_paths.append(path)
        for paths, is_removed in ((removed_paths, True), (restored_paths, False)):
            if paths:
                await self._store.set_removed(job.identity, paths, is_removed)
            for path in paths:
                known_files[path] = known_files[path]._replace(is_removed=is_removed)


def _create_scanners(project: Project, triggers: tuple[Trigger, ...]) -> dict[str, FileScanner]:
    if not any(trigger.file for trigger in triggers):
        return {}
    environment = project.environments.get(get_default_env(project) or "")
    mappings = {**project.map_paths, **(environment.map_paths if environment else {})}
    locator = PathResolver(project.folder, mappings, project.windows_paths, project.is_confined)
    return {
        trigger.key: FileScanner(locator, trigger.file, trigger.stable_for)
        for trigger in triggers
        if trigger.file
    }


def _scan_changed_jobs(jobs: list[_WatchedJob]) -> list[_WatchedJob]:
    """Scan, and return the jobs whose files must be compared with the known ones."""
    changed_jobs = []
    for job in jobs:
        is_changed = job.known_files is None
        error_message = None
        for scanner in job.scanners.values():
            if not scanner.needs_scan():
                continue
            previous_files = scanner.files
            try:
                scanner.scan_files()
            except (OSError, PacktrainError) as error:
                error_message = str(error)
            is_changed |= scanner.has_unstable_files or scanner.files != previous_files
        if error_message and error_message != job.error:
            get_logger().warning("cannot watch files", job=job.identity, error=error_message)
        job.error = error_message
        if is_changed:
            changed_jobs.append(job)
    return changed_jobs


def _select_stable_files(scanner: FileScanner, paths: list[str]) -> dict[str, FileStatus]:
    return {path: scanner.files[path] for path in paths if scanner.is_stable(path)}


def _is_new(status: FileStatus, known_file: KnownFile | None) -> bool:
    """A change of permissions alters only `ctime_ns`. So does moving a file away and back."""
    if known_file is None:
        return True
    if known_file.is_removed:
        return status != known_file.status
    return (status.size, status.mtime_ns) != (known_file.status.size, known_file.status.mtime_ns)
