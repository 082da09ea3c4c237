"""The routes that list, read, start, cancel, resume and abandon runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from packtrain.daemon.api.endpoint import (
    NO_CACHE_HEADERS,
    EmptyRequest,
    Endpoint,
    PageQuery,
    create_json_response,
    unpack_dataclasses,
)
from packtrain.daemon.api.event_streams import EventStreams
from packtrain.daemon.api.job_routes import DeployedTarget, require_deployed
from packtrain.daemon.report.log_lines import read_log_lines
from packtrain.daemon.report.report_builder import ReportBuilder
from packtrain.daemon.scheduling.run_request import RunRequest
from packtrain.daemon.service import DaemonService
from packtrain.errors import RefusedError, UnknownRunError
from packtrain.events import Level
from packtrain.model import Settings
from packtrain.runtime.launch.resume_planner import ResumeRequest
from packtrain.runtime.runs.termination import cancel_run
from packtrain.runtime.target_selection import CATALOG_PREFIX
from packtrain.state.journal.log_index import LogIndex
from packtrain.state.journal.queries import RunSummary

_REPORT_BUILDER_CACHE_SIZE = 8
_LOG_INDEX_CACHE_SIZE = 16
_SEQUENCE_NUMBER = re.compile(r"[0-9]{1,18}")


class RunQuery(PageQuery):
    """The filters of a list of runs."""

    project: str | None = None
    job: str | None = None
    status: str | None = None
    before: str | None = Field(None, description="The id of the last run of the previous page")
    unresolved: bool = Field(
        False, description="Only runs that are in progress, or unfinished and not superseded"
    )


class StartRequest(DeployedTarget):
    """The job or package to start, and its `parameters`."""

    parameters: Mapping[str, Any] = {}
    fresh: bool = Field(False, description="Ignore a checkpoint, or the job's unfinished run")


class ResumeBody(Settings):
    """The task paths to treat as `done` or to `redo`, and whether to `force` the resume."""

    done: tuple[str, ...] = ()
    redo: tuple[str, ...] = ()
    force: bool = False


class ReportQuery(Settings):
    """The attempt to report."""

    attempt: int | None = Field(None, ge=1, description="By default, the latest")
    known: str | None = Field(None, description="An earlier response's stamp: 204 if unchanged")


class LogQuery(PageQuery):
    """The filters and the page of a run's log."""

    task: str = Field("", description="A full path: only this task and its descendants")
    level: Level = Field("debug", description="The minimum level")
    text: str = ""
    until: int | None = Field(None, description="The last position, such as an attempt's 'until'")
    offset: int = Field(0, description="A negative offset counts from the end")


@dataclass(frozen=True, slots=True, kw_only=True)
class RunDetails(RunSummary):
    """The summary of a run, with its `parameters` and `tasks`."""

    parameters: Mapping[str, Any]
    tasks: list[dict[str, Any]]


class RunRoutes:
    """The endpoints for the runs in the state file of `service`."""

    def __init__(self, service: DaemonService) -> None:
        self._service = service
        self._history = service.repository.history
        self._event_streams = EventStreams(self._history)
        # Clients poll a run. A cached builder or index reads only the events that are new.
        self._get_report_builder = lru_cache(_REPORT_BUILDER_CACHE_SIZE)(
            self._create_report_builder
        )
        self._get_log_index = lru_cache(_LOG_INDEX_CACHE_SIZE)(self._create_log_index)
        self.endpoints = [
            Endpoint("GET", "/api/runs", "runs", self.list_runs, RunQuery, list[RunSummary]),
            Endpoint(
                "POST",
                "/api/runs",
                "start",
                self.start_run,
                StartRequest,
                RunSummary,
                201,
                headers={"idempotency_key": "Idempotency-Key", "traceparent": "traceparent"},
            ),
            Endpoint("GET", "/api/runs/{id}", "run", self.get_run, response_type=RunDetails),
            Endpoint("GET", "/api/runs/{id}/report", "report", self.get_report, ReportQuery),
            Endpoint("GET", "/api/runs/{id}/log", "log", self.get_log, LogQuery),
            Endpoint(
                "GET",
                "/api/runs/{id}/events",
                "events",
                self.stream_events,
                headers={"last_event_id": "Last-Event-ID"},
            ),
            Endpoint(
                "POST",
                "/api/runs/{id}/cancel",
                "cancel",
                self.cancel_run,
                response_type=RunSummary,
                status_code=202,
            ),
            Endpoint(
                "POST",
                "/api/runs/{id}/resume",
                "resume",
                self.resume_run,
                ResumeBody,
                response_type=RunSummary,
                status_code=202,
                headers={"traceparent": "traceparent"},
            ),
            Endpoint(
                "POST",
                "/api/runs/{id}/abandon",
                "abandon_run",
                self.abandon_run,
                response_type=RunSummary,
            ),
        ]

    async def list_runs(self, query: RunQuery) -> list[RunSummary]:
        """List runs, newest first."""
        return await self._history.search(
            query.limit,
            project=query.project,
            job=query.job,
            status=query.status,
            before=query.before,
            unresolved=query.unresolved,
        )

    async def start_run(
        self, body: StartRequest, idempotency_key: str | None, traceparent: str | None
    ) -> RunSummary:
        """Start or queue a deployed job or package, and respond once that is in the journal."""
        await require_deployed(self._service, body.project, body.job)
        request = RunRequest(
            target=CATALOG_PREFIX + body.project,
            name=body.name,
            options={
                "parameters": dict(body.parameters),
                "fresh": body.fresh,
                "trigger": "api",
                "idempotency_key": idempotency_key,
                "traceparent": traceparent,
            },
        )
        run_id = await self._service.start_run(request)
        return await self._find_run(run_id)

    async def get_run(self, _: EmptyRequest, run_id: str) -> RunDetails:
        """Return one run, with its parameters and tasks."""
        run = await self._find_run(run_id)
        view = await self._service.runtime.build_view(run)
        summary_fields = unpack_dataclasses(run)
        return RunDetails(
            **summary_fields, parameters=view.parameters, tasks=list(view.describe_tasks())
        )

    async def get_report(self, query: ReportQuery, run_id: str) -> Response:
        """Return the task graph of one attempt, with its timings and critical path."""
        run = await self._find_run(run_id)
        builder = self._get_report_builder(run.id, query.attempt or run.attempt)
        try:
            report = await builder.build_report(run, query.known)
        except RefusedError as error:
            raise HTTPException(404 if run.attempt else 409, str(error)) from None
        if report is None:
            return Response(None, 204, NO_CACHE_HEADERS)
        return create_json_response(report)

    async def get_log(self, query: LogQuery, run_id: str) -> Response:
        """Return a page of a run's log, and the total number of matching lines."""
        run = await self._find_run(run_id)
        log_index = self._get_log_index(run.id, query.task, query.level, query.text)
        positions = await log_index.find_positions(query.until)
        offset = query.offset
        if offset < 0:
            offset = max(0, len(positions) + offset)
        lines = await read_log_lines(self._history, positions[offset : offset + query.limit])
        return create_json_response({"total": len(positions), "offset": offset, "lines": lines})

    async def stream_events(
        self, _: EmptyRequest, run_id: str, last_event_id: str | None
    ) -> Response:
        """Stream a run's events as server-sent events, after Last-Event-ID, until it ends."""
        if last_event_id and not _SEQUENCE_NUMBER.fullmatch(last_event_id):
            raise HTTPException(400, "Last-Event-ID must be the sequence number of an event")
        run = await self._find_run(run_id)
        stream = self._event_streams.stream_events(run.id, after=int(last_event_id or 0))
        return StreamingResponse(stream, 200, NO_CACHE_HEADERS, "text/event-stream")

    async def cancel_run(self, _: EmptyRequest, run_id: str) -> RunSummary:
        """Request the cancellation of a run in progress."""
        run = await self._find_run(run_id)
        if not run.is_in_progress:
            raise HTTPException(409, f"run {run.id} is not running: it is {run.status}")
        return await cancel_run(self._service.repository, run.id)

    async def resume_run(
        self, body: ResumeBody, run_id: str, traceparent: str | None
    ) -> RunSummary:
        """Resume a run with the currently deployed version."""
        run = await self._find_run(run_id)
        if run.version is None:
            message = f"run {run.id} is not of a deployed version; use 'packtrain resume'"
            raise HTTPException(409, message)
        resume = ResumeRequest(id=run.id, done=body.done, redo=body.redo)
        request = RunRequest(
            resume=resume, options={"force": body.force, "traceparent": traceparent}
        )
        try:
            resumed_run_id = await self._service.start_run(request)
        except RefusedError as error:
            raise HTTPException(409, str(error)) from None
        return await self._find_run(resumed_run_id)

    async def abandon_run(self, _: EmptyRequest, run_id: str) -> RunSummary:
        """Close an unfinished run, so that nothing resumes it."""
        try:
            return await self._service.runtime.abandon(run_id)
        except UnknownRunError:
            raise _create_not_found_error(run_id) from None
        except RefusedError as error:
            raise HTTPException(409, str(error)) from None

    async def _find_run(self, run_id: str) -> RunSummary:
        try:
            return await self._service.runtime.summary(run_id)
        except RefusedError:
            raise _create_not_found_error(run_id) from None

    def _create_report_builder(self, run_id: str, attempt: int) -> ReportBuilder:
        """`run_id` is only part of the cache key."""
        return ReportBuilder(self._service.runtime.launcher, attempt)

    def _create_log_index(self, run_id: str, task_path: str, level: Level, text: str) -> LogIndex:
        return LogIndex(self._service.repository.database, run_id, task_path, level, text)


def _create_not_found_error(run_id: str) -> HTTPException:
    return HTTPException(404, f"there is no run '{run_id}'")
