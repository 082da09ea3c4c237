"""The catalog, `packtrain serve` and its HTTP API."""

import asyncio
import io
import json
import re
import signal
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from packtrain import Daemon, RefusedError, Runtime, UnknownRunError, UnknownTargetError
from packtrain.daemon.scheduling.run_request import RunRequest
from packtrain.daemon.workers import pool
from packtrain.runtime.services.operations import Operations
from support import dtsx
from support.processes import wait_until, with_in
from support.project_directory import COMMAND
from support.servers import HOST, smtp_server

NOTE = {"python": "steps:note"}
WAIT = {"wait": {"file": "go", "every": "10ms", "stable_for": 0}}
NIGHTLY = {"project": "dw", "job": "nightly"}


class ApiClient:
    """Calls the HTTP API through `session`. `process` is the daemon, if it is a subprocess."""

    def __init__(self, session, process=None):
        self.session = session
        self.process = process

    async def request(self, method, path, **options):
        async with self.session.request(method, f"api/{path}", **options) as response:
            return response.status, await response.json()

    async def get(self, path):
        status, body = await self.request("GET", path)
        assert status == 200, body
        return body

    async def start_run(self, **body):
        status, run = await self.request("POST", "runs", json=NIGHTLY | body)
        assert status == 201, run
        return run["id"]

    async def follow_events(self, run_id, until=lambda event: False):
        """Return the first event for which `until` is true, or else the last event."""
        async with self.session.get(f"api/runs/{run_id}/events") as response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if until(event):
                        break
        return event

    async def poll_until(self, path, predicate):
        while not predicate(body := await self.get(path)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return body


def is_log_event(event):
    return event["event"] == "log"


@asynccontextmanager
async def start_daemon(project_directory, *options):
    command = [*COMMAND, "serve", project_directory.path, "--port", "0", *options]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        address = await anext(
            line.split()[-1].decode() async for line in process.stdout if b"Serving" in line
        )
        headers = {"Authorization": f"Bearer {project_directory.read('.packtrain/state.db-token')}"}
        async with aiohttp.ClientSession(f"{address}/", headers=headers) as session:
            yield ApiClient(session, process)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def test_deploy_freezes_code_but_not_data(project, project_directory):
    project({"t": {"python": "own.step:run"}, "late": {"process": ["./not-there-yet"]}})
    project_directory.write("own/step.py", "def run(ctx): ctx.locate('out').write_text('one')")
    deployed = project_directory.run_cli("deploy")
    assert ("warning:" in deployed.stdout, "Version 1 of dw" in deployed.stdout) == (True, True)
    assert "Version 1" in project_directory.run_cli("deploy").stdout
    project({"t": {"python": "own.step:run"}})
    project_directory.write("own/step.py", "def run(ctx): ctx.locate('out').write_text('second')")
    assert "not deployed" in project_directory.run_cli("versions").stdout
    assert "Version 2" in project_directory.run_cli("deploy").stdout
    project({"t": {"python": "own.gone:run"}})
    assert project_directory.run_cli("deploy").returncode == 2
    project_directory.write("not-there-yet", "#!/bin/sh\n").chmod(0o755)

    caller = project_directory.write(
        "elsewhere/p.yaml", "tasks: {c: {package: {catalog: dw/load, executor: process}}}"
    )
    for expected in ("second", "one"):
        async with Runtime(state=project_directory / ".packtrain/state.db") as runtime:
            (await runtime.run(caller)).raise_for_status()
        assert project_directory.read("out") == expected
        assert project_directory.run_cli("rollback").returncode == (
            0 if expected == "second" else 2
        )
    versions = json.loads(project_directory.run_cli("versions", "--json").stdout)
    assert [(version["number"], version["is_current"]) for version in versions] == [
        (2, False),
        (1, True),
    ]


async def test_api_starts_streams_cancels_and_resumes_run(project, project_directory):
    parameters = {"parameters": {"day": {"type": "date", "default": "2027-01-01"}}}
    project({"a": NOTE, "b": {"after": "a", **WAIT}}, package=parameters)
    async with start_daemon(project_directory) as api:
        run_id = await api.start_run(parameters={"day": "2027-01-05"})
        await api.follow_events(run_id, is_log_event)
        assert (await api.request("POST", "runs", json=NIGHTLY))[0] == 409
        assert (await api.request("POST", f"runs/{run_id}/cancel"))[0] == 202
        assert (await api.follow_events(run_id))["status"] == "cancelled"
        project_directory.write("go", "")
        assert (await api.request("POST", f"runs/{run_id}/resume"))[0] == 202
        assert (await api.follow_events(run_id))["status"] == "succeeded"
        run = await api.get(f"runs/{run_id}")
        assert (run["attempt"], run["trigger"], run["version"]) == (2, "api", 1)
        assert [task["status"] for task in run["tasks"]] == ["restored", "succeeded"]
        await api.follow_events(await api.start_run(job=None, package="load"))
        assert project.notes() == ["a 2027-01-05", "a 2027-01-01"]
        assert [run["id"] for run in await api.get("runs?job=nightly&status=succeeded")] == [run_id]
        assert (await api.get("jobs"))[0]["last_run"]["id"] == run_id
        assert "post" in (await api.get("openapi.json"))["paths"]["/api/runs"]
        async with api.session.get("api/metrics") as metrics:
            assert 'packtrain_runs{status="succeeded"} 2.0\n' in await metrics.text()

        for expected_status, options in [
            (401, {"json": NIGHTLY, "headers": {"Authorization": "Bearer guess"}}),
            (403, {"json": NIGHTLY, "headers": {"Host": "rebound.example.com"}}),
            (403, {"json": NIGHTLY, "headers": {"Origin": "http://other.example.com"}}),
            (404, {"json": NIGHTLY | {"job": "nighty"}}),
            (404, {"json": {"project": str(project_directory.path)}}),
            (404, {"json": {"project": "dw", "package": "../packages/load"}}),
            (400, {"json": NIGHTLY | {"parameters": {"day": "soon"}}}),
            (400, {"json": NIGHTLY | {"connections": {}}}),
            (400, {"data": "{"}),
            (400, {"json": [1]}),
            (413, {"data": io.BytesIO(b" " * ((1 << 20) + 1))}),
        ]:
            status, body = await api.request("POST", "runs", **options)
            assert (status, list(body)) == (expected_status, ["error"]), options
        assert (await api.request("GET", "health", headers={"Authorization": ""}))[0] == 200
        assert len(await api.get("runs")) == 2
        assert "another daemon" in project_directory.run_cli("serve", "--port", "0").stderr


async def test_deploy_affects_new_runs_but_not_running_run(project, project_directory):
    project_directory.write("packages/child.yaml", json.dumps({"tasks": {"old": NOTE}}))
    project({"w": WAIT, "c": {"after": "w", "package": "child"}})
    async with start_daemon(project_directory) as api:
        run_id = await api.start_run()
        await api.follow_events(run_id, is_log_event)
        project_directory.write("packages/child.yaml", json.dumps({"tasks": {"new": NOTE}}))
        assert (await api.get("projects"))[0]["has_undeployed_changes"]
        project(
            {"w": WAIT, "c": {"after": "w", "package": "child"}}, {"schedules": {"every": "1s"}}
        )
        project_directory.run_cli("deploy")
        assert re.search(
            "(already|still) running", (await api.poll_until("skips", bool))[0]["reason"]
        )
        project_directory.write("go", "")
        await api.follow_events(run_id)
        runs = await api.poll_until("runs?status=succeeded", lambda runs: len(runs) > 1)
    assert [(run["version"], run["trigger"]) for run in runs[-2:]] == [(2, "schedule"), (1, "api")]
    assert project.notes()[:2] == ["c/child/old", "c/child/new"]


def create_alert_settings(server, **job):
    oncall = {"connection": "mail", "from": "etl@example.com", "to": "oncall@example.com"}
    return {
        "job": {"notify": {"failure": "oncall"}, **job},
        "connections": {"mail": {"url": f"smtp://{HOST}:{server.port}", "tls": "none"}},
        "notifications": {"oncall": oncall},
    }


async def test_worker_crash_is_isolated_and_notified(project, project_directory):
    async with smtp_server() as server:
        project(
            {"t": {"python": "steps:crash_once"}},
            **create_alert_settings(server, on_interrupt="stop"),
        )
        async with start_daemon(project_directory) as api:
            run_id = await api.start_run()
            await server.arrived.wait()
            run = await api.get(f"runs/{run_id}")
            assert (run["status"], "killed by SIGKILL" in run["error"]["message"]) == (
                "interrupted",
                True,
            )
            assert (await api.follow_events(await api.start_run()))["status"] == "succeeded"
    assert len(server.messages) == 1


async def test_daemon_restart_after_crash_notifies_and_resumes_run(
    project, project_directory, monkeypatch
):
    monkeypatch.setenv("DAEMON_TEST", str(project_directory.path))
    async with smtp_server() as server:
        project({"a": NOTE, "w": {"after": "a", **WAIT}}, **create_alert_settings(server))
        async with start_daemon(project_directory) as api:
            run_id = await api.start_run()
            await api.follow_events(run_id, is_log_event)
            api.process.kill()
        wait_until(lambda: not with_in("environ", f"DAEMON_TEST={project_directory.path}"))
        project_directory.write("go", "")
        async with start_daemon(project_directory) as api:
            await api.poll_until(f"runs/{run_id}", lambda run: run["status"] == "succeeded")
            await server.arrived.wait()
    (message,) = server.messages
    assert ("was interrupted" in message.get_content(), project.notes()) == (True, ["a"])
    assert "Failed task: load/w" in message.get_content()
    assert "resumes it by itself" in message.get_content()
    assert "packtrain resume" not in message.get_content()


@pytest.mark.parametrize(("grace", "expected_status"), [("30s", "restored"), ("50ms", "succeeded")])
async def test_sigterm_drains_tasks_and_leaves_run_resumable(
    project, project_directory, grace, expected_status
):
    project({"w": WAIT, "b": {"after": "w", **NOTE}})
    async with start_daemon(project_directory, "--grace", grace) as api:
        run_id = await api.start_run()
        await api.follow_events(run_id, is_log_event)
        api.process.send_signal(signal.SIGTERM)
        if grace == "30s":
            await api.follow_events(
                run_id, lambda event: "winding down" in event.get("message", "")
            )
            project_directory.write("go", "")
        assert await api.process.wait() == 0
    project_directory.write("go", "")
    async with Runtime(state=project_directory / ".packtrain/state.db") as runtime:
        assert ((await runtime.summary(run_id)).status, project.notes()) == ("interrupted", [])
        assert ((await runtime.resume()).tasks["w"].status, project.notes()) == (
            expected_status,
            ["b"],
        )


async def test_daemon_restart_resumes_run_without_repeating_rows(load_project, project_directory):
    load_project({"schedules": []}, WAIT)
    async with start_daemon(project_directory, "--grace", "10ms") as api:
        run_id = await api.start_run()
        await api.follow_events(run_id, is_log_event)
    project_directory.write("go", "")
    async with start_daemon(project_directory) as api:
        run = await api.poll_until(f"runs/{run_id}", lambda run: run["status"] == "succeeded")
    assert (run["attempt"], load_project.get_rows()) == (2, ["a"])


async def test_abandon_route_unblocks_job(load_project, project_directory):
    load_project({"schedules": []}, WAIT)
    async with start_daemon(project_directory) as api:
        run_id = await api.start_run()
        await api.follow_events(run_id, is_log_event)
        assert (await api.request("POST", f"runs/{run_id}/abandon"))[0] == 409
        assert (await api.request("POST", "runs/unknown/abandon"))[0] == 404
        await api.request("POST", f"runs/{run_id}/cancel")
        await api.follow_events(run_id)
        await api.poll_until("jobs", lambda jobs: jobs[0]["last_run"]["status"] == "cancelled")
        status, body = await api.request("POST", "runs", json=NIGHTLY)
        assert status == 409, body
        status, run = await api.request("POST", f"runs/{run_id}/abandon")
        assert (status, run["status"]) == (200, "abandoned")
        assert await api.get("runs?unresolved=true") == []
        assert (await api.get(f"runs/{run_id}/report"))["attempts"][0]["status"] == "abandoned"
        assert (await api.request("POST", f"runs/{run_id}/resume"))[0] == 409
        project_directory.write("go", "")
        assert (await api.follow_events(await api.start_run()))["status"] == "succeeded"


async def test_start_route_requires_fresh_after_committed_writes(load_project, project_directory):
    load_project({"schedules": []})
    project_directory.run_cli("run")
    async with start_daemon(project_directory) as api:
        status, body = await api.request("POST", "runs", json=NIGHTLY)
        assert (status, "has committed writes" in body["error"]) == (409, True)
        await api.follow_events(await api.start_run(fresh=True))
    assert load_project.get_rows() == ["a", "a"]


async def test_rejected_scheduled_start_is_recorded_as_failed_and_notified(
    project, project_directory
):
    async with smtp_server() as server:
        project_keys = {"parameters": {"key": {"required": True, "env": "NOT_SET_ANYWHERE"}}}
        project(**create_alert_settings(server, schedules={"every": "1s"}), **project_keys)
        async with start_daemon(project_directory) as api:
            await server.arrived.wait()
            assert (await api.get("runs"))[-1]["status"] == "failed"
    assert "'key' is required" in server.messages[0].get_content()


async def test_api_mounts_in_host_application(project, project_directory):
    project()
    project_directory.run_cli("deploy")
    async with Daemon(project_directory / ".packtrain/state.db") as daemon:
        host = Starlette(
            routes=[Mount("/etl", daemon.app("sesame", allow_hosts=["etl.example.com"]))]
        )
        server = uvicorn.Server(uvicorn.Config(host, lifespan="off", log_config=None, ws="none"))
        listener = socket.create_server((HOST, 0))
        address = f"http://{HOST}:{listener.getsockname()[1]}/etl/"
        server_task = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession(
            address, headers={"Authorization": "Bearer sesame"}
        ) as session:
            api = ApiClient(session)
            assert (await api.follow_events(await api.start_run()))["status"] == "succeeded"
            assert (await api.request("GET", "health", headers={"Authorization": ""}))[0] == 200
            assert (await api.request("GET", "jobs", headers={"Host": "etl.example.com"}))[0] == 200
            rejection = await api.request("GET", "jobs", headers={"Host": "other.example.com"})
            assert "allow_hosts" in rejection[1]["error"]
            document = await api.get("openapi.json")
            assert document["servers"] == [{"url": "/etl"}]
            (job,) = await api.get("jobs")
            content = document["paths"]["/api/jobs"]["get"]["responses"]["200"]["content"]
            schema_name = content["application/json"]["schema"]["items"]["$ref"].split("/")[-1]
            job_schema = document["components"]["schemas"][schema_name]
            assert job_schema["properties"].keys() == job.keys()
        server.should_exit = True
        await server_task


async def test_undeploy_stops_scheduling_but_not_running_run(project, project_directory, caplog):
    project({"w": WAIT, "t": {"after": "w", "python": "steps:gate"}})
    async with Daemon(project_directory / "state.db", grace="10s") as daemon:
        operations = Operations(daemon.runtime.launcher)
        await operations.deploy(project_directory.path, None, offline=True)
        await daemon.service.refresh_versions()
        run_id = await daemon.service.start_run(RunRequest(target="catalog:dw", name="nightly"))
        await operations.undeploy("dw")
        await daemon.service.refresh_versions()
        assert (daemon.service.versions, daemon.service.scheduler.job_schedulers) == ({}, {})
        project_directory.write("go", "")
        await (await daemon.runtime.get(run_id)).wait()
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert line.startswith(f"run finished run={run_id} job=dw/nightly status=failed error=load/t: ")
    assert line.endswith("the gate is shut")


async def test_error_types_distinguish_unknown_names_from_invalid_values(
    project, persistent_runtime, runtime
):
    path = project()
    for expected_type, coroutine in [
        (UnknownRunError, runtime.get("zzz")),
        (UnknownRunError, persistent_runtime.get("zzz")),
        (UnknownRunError, persistent_runtime.resume("zzz")),
        (UnknownTargetError, persistent_runtime.run(path, "zzz")),
        (UnknownTargetError, persistent_runtime.run(path / "zzz")),
        (UnknownTargetError, persistent_runtime.run("catalog:zzz")),
        (RefusedError, persistent_runtime.run(path, parameters={"zzz": 1})),
    ]:
        with pytest.raises(RefusedError, match="zzz") as raised:
            await coroutine
        assert raised.type is expected_type


async def test_resume_preserves_format_options(tmp_path):
    ssis = dtsx.SsisDirectory(tmp_path)
    steps = dtsx.build_note_task("first"), dtsx.build_gated_task("gate")
    file = ssis.write(
        "Main.dtsx", dtsx.build_package(*steps, edges=dtsx.build_chain("first", "gate"))
    )
    options = {"ssis": {"database": str(ssis / "dw.db")}}
    async with Runtime(state=ssis / "state/state.db") as runtime:
        assert (await runtime.run(file, format_options=options)).error.path == "Main/gate"
    ssis.open_gate()
    (await ssis.resume()).raise_for_status()
    assert ssis.notes == ["first", "open"]


async def test_daemon_can_be_entered_and_left_in_different_tasks(project, project_directory):
    project({"w": WAIT})
    tasks_before = asyncio.all_tasks()
    daemon = Daemon(project_directory / "state.db", grace="10ms")
    await asyncio.create_task(daemon.__aenter__())
    await Operations(daemon.runtime.launcher).deploy(project_directory.path, None, offline=True)
    request = RunRequest(target="catalog:dw", name="nightly")
    await daemon.service.start_run(request)
    await asyncio.create_task(daemon.__aexit__(None, None, None))
    assert asyncio.all_tasks() == tasks_before
    with pytest.raises(RefusedError, match="the daemon is stopping"):
        await daemon.service.start_run(request)
    async with Runtime(state=project_directory / "state.db") as runtime:
        assert [run.status for run in await runtime.runs()] == ["interrupted"]


async def test_drain_kills_blocked_worker_and_keeps_queued_run(
    project, project_directory, monkeypatch
):
    monkeypatch.setattr(pool, "_KILL_DELAY_SECONDS", 0.2)
    project({"t": {"python": "blocking:block_event_loop"}})
    source = """
        import time

        async def block_event_loop(ctx):
            ctx.locate("blocked").touch()
            time.sleep(600)
    """
    project_directory.write("blocking.py", source)
    async with Daemon(project_directory / "state.db", max_runs=1, grace="10ms") as daemon:
        await Operations(daemon.runtime.launcher).deploy(project_directory.path, None, offline=True)
        request = RunRequest(target="catalog:dw", name="packages/load")
        run_ids = [await daemon.service.start_run(request) for _ in range(2)]
        await asyncio.to_thread(wait_until, (project_directory / "blocked").exists)
        assert daemon.service.worker_pool.active_count == 1
        await daemon.service.drain()
        assert daemon.service.worker_pool.active_count == 0
        statuses = [(await daemon.runtime.summary(run_id)).status for run_id in run_ids]
        assert statuses == ["interrupted", "queued"]
