"""The channels `webhook` and `event_log`, and the content of notifications."""

import hmac
import json
import socket
import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from packtrain import DefinitionError, Package, Project, RefusedError, Runtime, Task
from packtrain.state.outbox import OutboxMessage
from support.servers import HOST, closed_port, smtp_server, web_server

SUSPEND = frozendict(suspend_when_waiting=True)
FAILING = Package("load", tasks={"t": Task(fail="no input")})
APPROVING = Package("load", tasks={"t": Task(approval={"message": "Publish?", "notify": "chat"})})
CHANNEL_SOURCE = """
from packtrain.contracts import Channel, DeliveryError

class Pager(Channel):
    async def resolve_address(self, notification, ctx):
        return await ctx.evaluate_settings(dict(notification.options))

    async def send(self, message, address):
        [failure] = message.details["failures"]
        with open(address["file"], "a") as file:
            is_first_attempt = file.tell() == 0
            print(address["team"], message.status, failure["path"], message.id, file=file)
        if is_first_attempt:
            raise DeliveryError("the pager service is busy", is_transient=True)
"""


def create_project(url, package=FAILING, **notification):
    return Project(
        "dw",
        packages=[package],
        parameters={"key": {"sensitive": True, "required": False}},
        connections={"chat": f"{url}/hooks/T0KEN"},
        notifications={"chat": {"via": "webhook", "connection": "chat", **notification}},
        jobs={
            "nightly": {"package": "load", "on_failure": "continue", "notify": {"failure": "chat"}}
        },
    )


async def run_and_flush(state_file, project, name=None, **request):
    async with Runtime(state=state_file) as runtime:
        return await runtime.run(project, name, **request)


async def retry_outbox(state_file):
    async with Runtime(state=state_file) as runtime:
        outbox = runtime.launcher.repository.outbox
        await outbox.retry_now()
        runtime.launcher.outbox_dispatcher.wake()
        await runtime.launcher.outbox_dispatcher.flush()
        return await outbox.list_deliveries(10)


async def list_deliveries(state_file):
    async with Runtime(state=state_file) as runtime:
        return await runtime.launcher.repository.outbox.list_deliveries(10)


@pytest.fixture
def state_file(tmp_path):
    return tmp_path / "state.db"


async def test_webhook_is_signed_and_lists_every_failed_task(state_file):
    tasks = {"a": Task(fail="no a"), "b": Task(sequence={"tasks": {"c": {"fail": "no c"}}})}
    async with web_server() as server:
        project = create_project(
            server.url, Package("load", tasks=tasks), secret={"expr": "@[$Project::key]"}
        )
        result = await run_and_flush(state_file, project, parameters={"key": "signing-key"})
    [request] = server.requests
    signed_content = f"{request.headers['Packtrain-Timestamp']}.".encode() + request.body
    digest = hmac.digest(b"signing-key", signed_content, "sha256").hex()
    assert request.headers["Packtrain-Signature"] == f"sha256={digest}"
    assert (request.method, request.target) == ("POST", "/hooks/T0KEN")
    body = json.loads(request.body)
    assert (body["run"], body["job"], body["status"]) == (result.id, "nightly", "Fail")
    assert sorted(failure["path"] for failure in body["failures"]) == ["load/a", "load/b/c"]
    assert "Failed task: load/a\nCause: no a" in body["text"]
    assert "Failed task: load/b/c\nCause: no c" in body["text"]
    assert b"signing-key" not in state_file.read_bytes()


@pytest.mark.parametrize(
    ("status", "expected_status"),
    [(503, "pending"), (429, "pending"), (404, "failed"), (307, "failed")],
)
async def test_webhook_status_decides_the_retry(state_file, status, expected_status):
    statuses = [status, 204]

    async def respond(request):
        return web.Response(status=statuses.pop(0), headers={"Location": "/elsewhere"})

    async with web_server(respond) as server:
        await run_and_flush(state_file, create_project(server.url))
        [delivery] = await list_deliveries(state_file)
        assert (delivery.status, delivery.error) == (
            expected_status,
            f"POST {server.url}: status {status}",
        )
        [delivery] = await retry_outbox(state_file)
    first_request, second_request = server.requests
    assert (delivery.status, second_request.body) == ("sent", first_request.body)
    assert "Packtrain-Signature" not in first_request.headers


async def test_webhook_connection_error_is_retried_and_omits_the_path(state_file):
    async with closed_port() as port:
        await run_and_flush(state_file, create_project(f"http://{HOST}:{port}"))
    [delivery] = await list_deliveries(state_file)
    assert (delivery.status, delivery.error) == (
        "pending",
        f"POST http://{HOST}:{port}: connection refused",
    )


@pytest.mark.parametrize("name", ["nightly", "packages/load"])
@pytest.mark.parametrize("is_message_lost", [False, True])
async def test_approval_notifies_once_and_waiting_is_no_failure(state_file, name, is_message_lost):
    async with web_server() as server:
        project = create_project(server.url, APPROVING)
        result = await run_and_flush(state_file, project, name, **SUSPEND)
        if is_message_lost:  # as after a crash between the event and its message
            server.requests.clear()
            with closing(sqlite3.connect(state_file, autocommit=True)) as connection:
                connection.execute("DELETE FROM outbox")
        async with Runtime(state=state_file) as runtime:
            assert (await runtime.resume(result.id, project, **SUSPEND)).status == "waiting"
    [body] = [json.loads(request.body) for request in server.requests]
    assert (body["status"], body["path"]) == ("Approval", "load/t")
    assert "Publish?" in body["text"]
    assert f"packtrain approve {result.id} load/t" in body["text"]


async def test_unknown_channel_is_rejected(runtime):
    project = create_project(f"http://{HOST}:1", via="webhok")
    with pytest.raises(RefusedError, match=r"notifications.chat.via: .*webhok.*webhook"):
        await runtime.run(project)
    problems = await runtime.validate(project, offline=True)
    assert any("webhok" in problem.message for problem in problems)


@pytest.mark.parametrize(
    ("notification", "expected_text"),
    [
        ({"via": "webhook"}, "missing key 'connection'"),
        ({"via": ["email", "webhook"], "connection": "c"}, "cannot share"),
        ({"via": "event_log", "syslog": "::1"}, r"like \[::1\]:514"),
        ({"via": "event_log", "syslog": "localhost:65536"}, "not between 1 and 65535"),
    ],
)
def test_invalid_notification_is_rejected(notification, expected_text):
    with pytest.raises(DefinitionError, match=expected_text):
        Project("dw", notifications={"chat": notification})


async def test_event_log_accepts_an_ipv6_address():
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as syslog:
        try:
            syslog.bind(("::1", 0))
        except OSError:
            pytest.skip("there is no IPv6 loopback address")
        address = f"[::1]:{syslog.getsockname()[1]}"
        project = create_project(f"http://{HOST}:1", via="event_log", syslog=address)
        await run_and_flush(None, project)
        assert b"dw: nightly Fail" in syslog.recv(4096, socket.MSG_DONTWAIT)


async def test_email_in_the_format_of_version_0_1_0_is_sent(state_file, tmp_path):
    async with smtp_server() as server:
        content = {
            "subject": "dw: nightly Fail",
            "text": "It failed.\n",
            "status": "Fail",
            "server": {"url": f"smtp://{HOST}:{server.port}", "tls": "none"},
            "folder": tmp_path,
            "from": ["etl@example.com"],
            "to": ["reached@example.com", "left@example.com"],
            "cc": [],
            "left": ["left@example.com"],
        }
        names = dict.fromkeys(("key", "run", "identity", "notification", "subject"), "old")
        async with Runtime(state=state_file) as runtime:
            message = OutboxMessage(channel="email", content=content, **names)
            await runtime.launcher.repository.outbox.add(message)
        await retry_outbox(state_file)
    assert [envelope.rcpt_tos for envelope in server.envelopes] == [["left@example.com"]]


async def test_third_party_channel_is_retried_through_the_outbox(state_file, tmp_path, monkeypatch):
    (tmp_path / "pager_channel.py").write_text(CHANNEL_SOURCE)
    metadata = tmp_path / "pager_channel-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: pager-channel\nVersion: 1\n")
    entry_points = "[packtrain.channels]\nacme.pager = pager_channel:Pager\n"
    (metadata / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    log_file = tmp_path / "pages.txt"
    options = {"file": str(log_file), "team": {"expr": 'UPPER("data")'}}
    project = Project(
        "dw",
        packages=[FAILING],
        notifications={"pager": {"via": "acme.pager", "options": options}},
        jobs={"nightly": {"package": "load", "notify": {"failure": "pager"}}},
    )

    await run_and_flush(state_file, project)
    [delivery] = await retry_outbox(state_file)
    first_line, second_line = log_file.read_text().splitlines()
    assert (delivery.channel, delivery.status) == ("acme.pager", "sent")
    assert first_line == second_line
    assert first_line.startswith("DATA Fail load/t ")
