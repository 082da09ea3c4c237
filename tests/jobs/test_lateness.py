"""`Late` notifications for runs that block a firing or far exceed their recent durations."""

import asyncio
import json
import logging
import socket
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest

from packtrain import Runtime, Scheduler
from packtrain.daemon.scheduling import lateness
from packtrain.daemon.scheduling.scheduler import Clock
from packtrain.events import RunStarted
from packtrain.model import Job
from packtrain.runtime.services.queueing import enqueue_start
from support.runs import wait_for_event
from support.servers import HOST, smtp_server, web_server

WAIT = {"wait": {"file": "go", "every": "5ms", "stable_for": 0}}


class OffsetClock(Clock):
    offset = timedelta()

    def now(self):
        return datetime.now(UTC) + self.offset


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(lateness, "_POLL_SECONDS", 0.01)
    return OffsetClock()


@asynccontextmanager
async def open_scheduler(project_directory, clock):
    async with (
        Runtime(state=project_directory / "state.db") as runtime,
        Scheduler(runtime, project_directory.path, clock=clock),
    ):
        yield runtime


@pytest.mark.parametrize(
    ("schedules", "durations", "expected_seconds"),
    [
        ([], [], None),
        ([], [1, 1], None),
        ([], [1, 1, 1], 302),
        ([], [3600, 60, 60], 7500),
        ({"every": "1h", "timezone": "UTC"}, [], 3600),
        ({"every": "1h", "enabled": False}, [], None),
        ({"every": "2s"}, [], 10),
        ({"every": "1m"}, [30, 30, 30], 60),
        ({"every": "1m"}, [90, 90, 90], 480),
    ],
)
def test_deadline_follows_schedule_and_durations(schedules, durations, expected_seconds):
    start_time = datetime(2027, 1, 1, tzinfo=UTC)
    started = RunStarted(run="1", path="load", project="dw", parameters={}, time=start_time)
    deadline = lateness.compute_deadline(
        Job(package="load", schedules=schedules), started, durations
    )
    assert (deadline and (deadline.time - start_time).total_seconds()) == expected_seconds


async def test_blocking_run_sends_one_late_mail(load_project, project_directory, clock):
    async with smtp_server() as server:
        target = load_project(last_task=WAIT, mail_server=server)
        async with (
            open_scheduler(project_directory, clock) as runtime,
            open_scheduler(project_directory, clock),
        ):
            run = await runtime.start(target)
            clock.offset = timedelta(hours=1, minutes=1)
            await server.arrived.wait()
            clock.offset = timedelta()
            project_directory.write("go", "")
            assert (await run.wait()).status == "succeeded"
    [message] = [message for message in server.messages if "Late" in message["Subject"]]
    assert "is still running, and blocks its firing of" in message.get_content()


async def test_slow_run_without_notification_is_logged(project, project_directory, clock, caplog):
    target = project({"t": WAIT})
    async with open_scheduler(project_directory, clock) as runtime:
        project_directory.write("go", "")
        for _ in range(3):
            await runtime.run(target)
        (project_directory / "go").unlink()
        run = await runtime.start(target)
        clock.offset = timedelta(minutes=10)
        while "run is late" not in caplog.text:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    [record] = [record for record in caplog.records if "run is late" in record.getMessage()]
    assert record.levelno == logging.WARNING
    assert f"job=dw/nightly run={run.id} reason=far exceeds" in record.getMessage()


async def test_late_is_sent_while_task_blocks_event_loop(project, project_directory, clock):
    messages = []

    async def block_event_loop(ctx):
        clock.offset = timedelta(days=400)
        messages.append(syslog.recv(4096).decode())
        clock.offset = timedelta()

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as syslog:
        syslog.bind((HOST, 0))
        syslog.settimeout(20)
        event_log = {"via": "event_log", "syslog": f"{HOST}:{syslog.getsockname()[1]}"}
        job = {"schedules": {"cron": "0 0 1 1 *"}, "notify": {"failure": "log"}}
        target = project(job=job, notifications={"log": event_log})
        async with open_scheduler(project_directory, clock) as runtime:
            (await runtime.run(target, replace={"t": block_event_loop})).raise_for_status()
    assert "dw: nightly Late" in messages[0]


async def test_suspended_run_is_late_once(project, project_directory, clock):
    async with web_server() as server:
        finish_by = f"{datetime.now().astimezone() + timedelta(hours=2):%H:%M}"
        target = project(
            {"first": {"approval": "Load?"}, "second": {"after": "first", "approval": "Publish?"}},
            {"finish_by": finish_by, "notify": {"failure": "chat"}},
            connections={"chat": server.url},
            notifications={"chat": {"via": "webhook", "connection": "chat"}},
        )
        async with open_scheduler(project_directory, clock) as runtime:
            result = await runtime.run(target, suspend_when_waiting=True)
            run = await runtime.get(result.id)
            await runtime.approve(run.id)
            await wait_for_event(run, "approval_requested", message="Publish?")
            while (await runtime.summary(run.id)).status != "waiting":  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            clock.offset = timedelta(hours=4)
            while not server.requests:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await runtime.approve(run.id)
            assert (await run.wait()).status == "succeeded"
    [request] = server.requests
    expected_text = f"is still waiting, and should have finished by {finish_by}"
    assert expected_text in json.loads(request.body)["text"]


async def test_queued_firing_is_late(project, project_directory, clock):
    async with web_server() as server:
        target = project(
            job={"finish_by": "06:00", "notify": {"failure": "chat"}},
            connections={"chat": server.url},
            notifications={"chat": {"via": "webhook", "connection": "chat"}},
        )
        async with open_scheduler(project_directory, clock) as runtime:
            await runtime.launcher.repository.schedules.set_paused("dw/jobs/nightly", True)
            await enqueue_start(
                runtime.launcher, target, "nightly", {"trigger": "schedule"}, is_manual=False
            )
            clock.offset = timedelta(days=2)
            while not server.requests:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    [request] = server.requests
    assert "is still queued, and should have finished by 06:00" in json.loads(request.body)["text"]
