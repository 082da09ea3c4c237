"""The routes for deployed projects, their jobs, skipped fire times and notifications."""

from typing import Any, Self

from pydantic import model_validator

from packtrain.daemon.api.endpoint import EmptyRequest, Endpoint, PageQuery
from packtrain.daemon.job_status import JobStatus, get_job_statuses
from packtrain.daemon.report.parameter_form import build_parameter_form
from packtrain.daemon.service import DaemonService
from packtrain.errors import UnknownTargetError, format_unknown_name
from packtrain.model import Settings
from packtrain.runtime.target_selection import (
    CATALOG_PREFIX,
    format_job_identity,
    get_job,
    select_run_target,
)
from packtrain.state.outbox import Delivery
from packtrain.state.schedule_store import Skip


class DeployedTarget(Settings):
    """A `job` or `package` of the deployed `project`. Without either, the project's `main`."""

    project: str
    job: str | None = None
    package: str | None = None

    @model_validator(mode="after")
    def _reject_job_with_package(self) -> Self:
        if self.job and self.package:
            raise ValueError("specify 'job' or 'package', not both")
        return self

    @property
    def name(self) -> str | None:
        """The `name` argument of `Runtime.run` that selects this job or package."""
        return f"packages/{self.package}" if self.package else self.job


class PauseRequest(Settings):
    """Whether `job` of `project` is `paused`."""

    project: str
    job: str
    paused: bool = True


class NotificationQuery(PageQuery):
    """A query for all notifications, or only the `undelivered` ones."""

    undelivered: bool = False


async def require_deployed(service: DaemonService, project_name: str, job_name: str | None) -> None:
    """Raise `UnknownTargetError` unless `service` has `project_name` and any `job_name` in it."""
    await service.refresh_versions()
    project = service.scheduler.projects.get(project_name)
    if project is None:
        raise UnknownTargetError(format_unknown_name("project", project_name, service.versions))
    if job_name is not None:
        get_job(project, job_name)


class JobRoutes:
    """The endpoints for the projects and jobs of `service`."""

    def __init__(self, service: DaemonService) -> None:
        self._service = service
        self.endpoints = [
            Endpoint("GET", "/api/projects", "projects", self.list_projects),
            Endpoint("GET", "/api/parameters", "parameters", self.list_parameters, DeployedTarget),
            Endpoint("GET", "/api/jobs", "jobs", self.list_jobs, response_type=list[JobStatus]),
            Endpoint(
                "POST", "/api/jobs/pause", "pause", self.pause_job, PauseRequest, PauseRequest
            ),
            Endpoint("GET", "/api/skips", "skips", self.list_skips, PageQuery, list[Skip]),
            Endpoint(
                "GET",
                "/api/notifications",
                "notifications",
                self.list_notifications,
                NotificationQuery,
                list[Delivery],
            ),
        ]

    async def list_projects(self, _: EmptyRequest) -> list[dict[str, Any]]:
        """List the deployed projects, with their packages."""
        service = self._service
        await service.refresh_versions()
        await service.detect_undeployed_changes()
        with service.runtime.launcher.open_loader() as (loader, _thread_pool):
            package_names = {
                project_name: await loader.list_package_names(project)
                for project_name, project in list(service.scheduler.projects.items())
            }
        return [
            {
                "name": project_name,
                "version": version.number,
                "deployed": version.deployed,
                "env": version.env,
                "has_undeployed_changes": project_name in service.modified_projects,
                "packages": sorted(package_names.get(project_name, ())),
            }
            for project_name, version in service.versions.items()
        ]

    async def list_parameters(self, query: DeployedTarget) -> list[dict[str, Any]]:
        """List the parameters of a job or package, with their types."""
        await require_deployed(self._service, query.project, query.job)
        with self._service.runtime.launcher.open_loader() as (loader, _):
            return build_parameter_form(
                await select_run_target(loader, CATALOG_PREFIX + query.project, query.name)
            )

    async def list_jobs(self, _: EmptyRequest) -> list[JobStatus]:
        """List every job, with its next fire time and its last run."""
        await self._service.refresh_versions()
        scheduler = self._service.scheduler
        jobs = [
            (scheduler.projects[job.project_name], job.job_name, job.next_fire_time)
            for job in scheduler.job_schedulers.values()
        ]
        return await get_job_statuses(self._service.repository, jobs)

    async def pause_job(self, body: PauseRequest) -> dict[str, Any]:
        """Skip a job's fire times until this is called again with `paused` false."""
        await require_deployed(self._service, body.project, body.job)
        identity = format_job_identity(body.project, body.job)
        await self._service.repository.schedules.set_paused(identity, body.paused)
        return dict(body)

    async def list_skips(self, query: PageQuery) -> list[Skip]:
        """List the skipped fire times with their reasons, newest first."""
        return await self._service.repository.schedules.list_skips(query.limit)

    async def list_notifications(self, query: NotificationQuery) -> list[Delivery]:
        """List the notifications with their delivery status, newest first."""
        outbox = self._service.repository.outbox
        return await outbox.list_deliveries(query.limit, undelivered=query.undelivered)
