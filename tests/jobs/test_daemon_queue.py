"""Queued and waiting runs under several daemons, through their HTTP API."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime

import aiohttp
import uvicorn

from packtrain import Daemon, Package, Project, Runtime, Task
from packtrain.daemon.scheduling.scheduler import Clock
from support.actions import get_statuses
from support.project_directory import COMMAND
from support.runs import wait_for_event
from support.servers import HOST

NOTE = {"python": "steps:note"}
WAIT = {"wait": {"file": "go", "every": "10ms", "stable_for": 0}}
TOKEN = "test-token"
PACKAGE = {"project": "dw", "package": "load"}
JOB = {"project": "dw", "job": "nightly"}


class FixedClock(Clock):
    time = datetime(2027, 1, 1, 9, 30, tzinfo=UTC)

    def now(self):
        return self.time

    async def sleep(self, seconds):
        await asyncio.sleep(0.01)


@asynccontextmanager
async def serve_daemon(project_directory, **options):
    """Yield a daemon, and a function that calls its API and returns the status and the body."""
    async with Daemon(project_directory / "state.db", grace="10ms", **options) as daemon:
        await daemon.deploy(project_directory.path)
        server = uvicorn.Server(uvicorn.Config(daemon.app(TOKEN), lifespan="off", log_config=None))
        with socket.create_server((HOST, 0)) as listener:
            server_task = asyncio.create_task(server.serve([listener]))
            url = f"http://{HOST}:{listener.getsockname()[1]}/api/"
            authorization = {"Authorization": f"Bearer {TOKEN}"}
            try:
                async with aiohttp.ClientSession(url, headers=authorization) as session:

                    async def call_api(path, body=None, **headers):
                        method = "GET" if body is None else "POST"
                        response = await session.request(method, path, json=body, headers=headers)
                        if response.content_type == "application/json":
                            return response.status, await response.json()
                        return response.status, await response.text()

                    yield daemon, call_api
            finally:
                server.should_exit = True
                await server_task


async def wait_until(predicate):
    async with asyncio.timeout(60):
        while not await predicate():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def wait_for_status(daemon, run_id, status, attempt=1):
    async def has_status():
        run = await daemon.runtime.summary(run_id)
        return (run.status, run.attempt) == (status, attempt)

    await wait_until(has_status)


async def test_starts_beyond_max_runs_and_through_follower_are_queued(project, project_directory):
    project({"a": NOTE, "b": {"after": "a", **WAIT}}, package={"parameters": {"number": 0}})
    async with (
        serve_daemon(project_directory, max_runs=1) as (leader, call_leader),
        serve_daemon(project_directory) as (follower, call_follower),
    ):
        assert (leader.is_leader, follower.is_leader) == (True, False)
        key = {"Idempotency-Key": "request-42"}
        _, first = await call_leader("runs", PACKAGE, **key)
        for call_api in (call_leader, call_follower):
            assert (await call_api("runs", PACKAGE, **key))[1]["id"] == first["id"]
            assert (await call_api("runs", JOB, **key))[0] == 422
            assert (await call_api("runs", PACKAGE | {"parameters": {"number": "x"}}))[0] == 400
        _, second = await call_leader("runs", JOB | {"parameters": {"number": 1}})
        assert (await call_follower("runs", JOB))[0] == 409
        _, third = await call_follower("runs", PACKAGE | {"parameters": {"number": 2}})
        _, queued_runs = await call_follower("runs?status=queued")
        assert [run["id"] for run in queued_runs] == [third["id"], second["id"]]
        assert (await call_follower(f"runs/{third['id']}"))[1]["parameters"] == {"number": 2}
        assert (await call_follower(f"runs/{third['id']}/report"))[0] == 409
        assert (await call_follower(f"runs/{third['id']}/cancel", {}))[1]["status"] == "cancelled"

        assert (await call_follower(f"runs/{first['id']}/cancel", {}))[1]["status"] == "cancelling"
        await wait_for_status(follower, second["id"], "running")
        assert (await call_follower(f"runs/{first['id']}/resume", {}))[1]["status"] == "queued"
        assert (await call_follower(f"runs/{first['id']}/resume", {}))[0] == 409
        project_directory.write("go", "")
        await wait_for_status(follower, first["id"], "succeeded", attempt=2)

        events_path = f"runs/{second['id']}/events"
        _, stream = await call_follower(events_path)
        first_message, _, other_messages = stream.partition("\n\n")
        first_event = json.loads(first_message.partition("data: ")[2])
        assert first_event["event"] == "run_queued"
        last_event_id = {"Last-Event-ID": str(first_event["sequence"])}
        assert await call_follower(events_path, **last_event_id) == (200, other_messages)
        assert (await call_follower(events_path, **{"Last-Event-ID": "x"}))[0] == 400
        assert (await call_follower(f"runs/{second['id']}/report"))[0] == 200
    assert project.notes() == ["a 0", "a 1"]


async def test_waiting_run_needs_no_worker_and_survives_takeover_and_redeploy(
    project, project_directory
):
    project(
        {
            "sign_off": {"approval": {"message": "Publish?"}},
            "arrived": {"after": "sign_off", "wait": {"signal": "ready"}},
            "expired": {
                "after": "arrived",
                "wait": {"signal": "never"},
                "timeout": "500ms",
                "allow_failure": True,
            },
            "last": {"after": {"task": "expired", "outcome": "completion"}, **NOTE},
        }
    )
    async with AsyncExitStack() as leader_stack:
        leader, call_leader = await leader_stack.enter_async_context(
            serve_daemon(project_directory, max_runs=1)
        )
        run_ids = [(await call_leader("runs", body))[1]["id"] for body in (JOB, PACKAGE, PACKAGE)]
        for run_id in run_ids:
            await wait_for_status(leader, run_id, "waiting")

        async def has_no_worker():
            return "packtrain_workers 0.0" in (await call_leader("metrics"))[1]

        await wait_until(has_no_worker)
        assert (await call_leader("runs", JOB))[0] == 409
        project({"other": NOTE})
        async with serve_daemon(project_directory) as (follower, call_api):
            await leader_stack.aclose()
            assert (await call_api(f"runs/{run_ids[1]}/cancel", {}))[1]["status"] == "cancelled"
            assert (await call_api(f"runs/{run_ids[2]}/abandon", {}))[1]["status"] == "abandoned"
            assert (await call_api(f"runs/{run_ids[0]}/approvals", {"approved": True}))[0] == 200
            await wait_for_status(follower, run_ids[0], "waiting", attempt=2)
            await call_api("signals", {"name": "ready"})
            result = await (await follower.runtime.get(run_ids[0])).wait()
            assert (result.status, follower.is_leader) == ("succeeded", True)
            assert (await call_api(f"runs/{run_ids[0]}/report"))[1]["run"]["version"] == 1
    assert project.notes() == ["last"]


async def test_firing_beyond_max_runs_is_queued_once_across_restart(project, project_directory):
    project(job={"schedules": {"every": "1h", "timezone": "UTC"}})
    project_directory.write("packages/slow.yaml", json.dumps({"tasks": {"w": WAIT}}))
    clock = FixedClock()
    async with serve_daemon(project_directory, max_runs=1, clock=clock) as (daemon, call_api):

        async def get_items(path):
            return (await call_api(path))[1]

        await call_api("runs", {"project": "dw", "package": "slow"})
        clock.time = clock.time.replace(hour=10, minute=0)
        await wait_until(lambda: get_items("runs?status=queued"))
        clock.time = clock.time.replace(hour=11)
        await wait_until(lambda: get_items("skips"))
        [queued_run] = await get_items("runs?job=nightly")
    shown = project_directory.run_cli("show", queued_run["id"], "--state", "state.db")
    assert shown.stdout.startswith(f"Run {queued_run['id']} queued")
    async with serve_daemon(project_directory, clock=clock) as (daemon, call_api):
        await wait_for_status(daemon, queued_run["id"], "succeeded")
        await daemon.service.scheduler.wait_until_idle()
        [run] = await get_items("runs?job=nightly")
        assert (run["scheduled"], len(await get_items("skips"))) == ("2027-01-01T10:00:00+00:00", 1)
    assert project.notes() == ["t"]


async def test_standby_takes_over_port_of_killed_daemon(project, project_directory):
    project()

    async def start_server(exit_stack, *options):
        command = [*COMMAND, "serve", project_directory.path, *options]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        exit_stack.push_async_callback(process.communicate)
        exit_stack.callback(lambda: process.returncode is None and process.terminate())
        return process

    async def read_line(process, prefix):
        return await anext(
            line.decode() async for line in process.stdout if line.startswith(prefix)
        )

    async with AsyncExitStack() as exit_stack:
        leader = await start_server(exit_stack, "--port", "0")
        url = (await read_line(leader, b"Serving on")).split()[-1]
        standby = await start_server(exit_stack, "--standby", "--port", url.rpartition(":")[2])
        await read_line(standby, b"Standing by")
        leader.kill()
        await leader.wait()
        async with asyncio.timeout(5):
            assert url in await read_line(standby, b"Serving on")
        token = project_directory.read(".packtrain/state.db-token")
        headers = {"Authorization": f"Bearer {token}"}
        async with aiohttp.ClientSession(f"{url}/api/", headers=headers) as session:
            run = await (await session.post("runs", json=JOB)).json()
            await (await session.get(f"runs/{run['id']}/events")).read()
    assert project.notes() == ["t"]


async def test_runs_that_wait_in_their_process_leave_capacity(project, project_directory):
    pooled_jobs = {name: {"package": "load", "pool": "dw"} for name in ("first", "second")}
    project(jobs=pooled_jobs, pools={"dw": 1})
    # A run with a failure that is not absorbed cannot be suspended.
    wait = {"wait": {"signal": "ready"}, "after": {"task": "load", "outcome": "failure"}}
    receiver = {"max_errors": 1, "tasks": {"load": {"fail": "no input"}, "wait": wait}}
    project_directory.write("packages/receiver.yaml", json.dumps(receiver))
    project_directory.write("packages/sender.yaml", "tasks: {send: {signal: ready}}")
    is_released = asyncio.Event()

    async def hold_slot(ctx):
        ctx.log.info("holding the slot")
        await is_released.wait()

    holder = Package("holder", tasks={"hold": Task(hold_slot, pool="dw")})
    async with (
        serve_daemon(project_directory, max_runs=1) as (daemon, call_api),
        Runtime(state=project_directory / "state.db") as runtime,
    ):
        holder_run = await runtime.start(Project("other", packages=[holder], pools={"dw": 1}))
        await wait_for_event(holder_run, "log", message="holding the slot")
        first = await daemon.enqueue("dw", "first")
        await wait_for_status(daemon, first.id, "queued")
        second = await daemon.enqueue("dw", "second")
        receiver_run = await daemon.enqueue("dw", "receiver")
        await wait_for_status(daemon, receiver_run.id, "waiting")
        await daemon.enqueue("dw", "sender")
        assert get_statuses(await receiver_run.wait())["wait"] == "succeeded"

        assert (await runtime.summary(second.id)).attempt == 0
        _, metrics = await call_api("metrics")
        assert 'packtrain_pool_slots_used{pool="dw"} 1.0' in metrics
        assert 'packtrain_pool_queue_length{pool="dw"} 1.0' in metrics
        is_released.set()
        assert (await second.wait()).status == "succeeded"
    assert project.notes() == ["t", "t"]


async def test_paused_job_with_a_queue_is_started_by_hand_and_undeployed(
    project, project_directory
):
    project(job={"triggers": {"signal": "ready"}}, package={"parameters": {"number": 0}})
    async with serve_daemon(project_directory) as (daemon, call_api):
        await call_api("jobs/pause", JOB)
        await call_api("signals", {"name": "ready", "payload": {"number": 1}})
        await wait_until(daemon.runtime.runs)
        [triggered_run] = await daemon.runtime.runs()
        _, manual_run = await call_api("runs", JOB)
        await wait_for_status(daemon, manual_run["id"], "succeeded")

        arguments = ("undeploy", "dw", "--state", "state.db")
        undeployed = await asyncio.to_thread(project_directory.run_cli, *arguments)
        assert f"Cancelled the queued run {triggered_run.id}" in undeployed.stdout
        _, [unresolved_run] = await call_api("runs?unresolved=true")
        assert "was undeployed" in unresolved_run["error"]["message"]

        await daemon.deploy(project_directory.path)
        await call_api("jobs/pause", JOB | {"paused": False})
        async with serve_daemon(project_directory) as (_, call_follower):
            assert (await call_follower(f"runs/{triggered_run.id}/resume", {}))[0] == 202
        await wait_for_status(daemon, triggered_run.id, "succeeded")
    assert project.notes() == ["t 0", "t 1"]
