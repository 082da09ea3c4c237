"""Turning the stored occurrences of triggers into queued runs, each exactly once."""

import json
from collections.abc import Container, Mapping
from typing import Any

import anyio

from packtrain.daemon.background_tasks import RateLimiter, log_errors, run_with_single_cancel
from packtrain.daemon.scheduling.job_scheduler import JobScheduler
from packtrain.errors import StateError
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.request import Request
from packtrain.runtime.services.queueing import enqueue_job
from packtrain.state.coordination.triggers import Firing

_RETRY_SECONDS = 1.0


class TriggerDispatcher:
    """Queues a run for each firing of the jobs in `job_schedulers` that are owned.

    An occurrence is removed after its run is queued. Its id is the run's idempotency key, so a
    crash between the two repeats nothing.
    """

    def __init__(self, launcher: RunLauncher, job_schedulers: Mapping[str, JobScheduler]) -> None:
        self.firing_count = 0
        """The number of firings that it has dispatched."""
        self._lock = anyio.Lock()
        self._launcher = launcher
        self._repository = launcher.require_repository()
        self._job_schedulers = job_schedulers

    async def run(self) -> None:
        """Dispatch after each change of the state file, until cancelled."""
        changes = self._repository.changes
        rate_limiter = RateLimiter(interval_seconds=0.005, burst_count=10)
        while True:
            version = changes.version
            is_complete = False
            with log_errors("cannot dispatch triggers"):
                await run_with_single_cancel(self.dispatch_firings())
                is_complete = True
            if is_complete:
                await rate_limiter.wait()
                await changes.wait(version)
            else:
                await anyio.sleep(_RETRY_SECONDS)

    async def dispatch_firings(self) -> None:
        """Queue a run for each firing, in the order of their occurrence.

        An error in a firing of one job is raised after those of the other jobs are queued.
        """
        errors_by_job: dict[str, StateError] = {}
        async with self._lock:
            while firings := await self._list_owned_firings(excluded_jobs=errors_by_job):
                # Only the oldest of each job, since its next may precede that of another trigger.
                oldest_firings = {firing.identity: firing for firing in reversed(firings)}
                for firing in sorted(oldest_firings.values()):
                    try:
                        await self._enqueue_run(firing)
                    except StateError as error:
                        errors_by_job[firing.identity] = error
                    else:
                        self.firing_count += 1
        if errors_by_job:
            raise next(iter(errors_by_job.values()))

    async def _list_owned_firings(self, excluded_jobs: Container[str]) -> list[Firing]:
        return [
            firing
            for firing in await self._repository.triggers.list_firings()
            if self._is_owned(firing) and firing.identity not in excluded_jobs
        ]

    def _is_owned(self, firing: Firing) -> bool:
        job_scheduler = self._job_schedulers.get(firing.identity)
        return job_scheduler is not None and job_scheduler.is_owned

    async def _enqueue_run(self, firing: Firing) -> None:
        request = await self._create_request(firing)
        job_scheduler = self._job_schedulers.get(firing.identity)
        if job_scheduler:
            project = job_scheduler.resumer.project
            key = f"occurrence {firing.id}"
            await enqueue_job(self._launcher, project, job_scheduler.job_name, key, request)
            await self._repository.triggers.remove_firing(firing)

    async def _create_request(self, firing: Firing) -> Request:
        kind = firing.trigger.partition(" ")[0]
        if kind == "file":
            paths = [path for path, *_ in json.loads(firing.data)]
            return Request(trigger=kind, trigger_data={"files": paths})
        if kind == "job":
            return Request(trigger=kind, trigger_data={"run": firing.data})
        parameters = await self._select_parameters(firing)
        return Request(trigger=kind, trigger_data={"signal": firing.source}, parameters=parameters)

    async def _select_parameters(self, firing: Firing) -> dict[str, Any]:
        """Omit the keys that belong to the signal's other jobs. An unknown key fails the run."""
        payload = self._repository.signals.decode_payload(firing.data)
        display_name = self._job_schedulers[firing.identity].display_name
        own_names: set[str] = set()
        other_names: set[str] = set()
        for rules in await self._repository.triggers.list_payload_rules(firing.source):
            names = own_names if rules["job"] == display_name else other_names
            names.update(rules["types"])
        omitted_names = other_names - own_names
        return {key: value for key, value in payload.items() if key not in omitted_names}
