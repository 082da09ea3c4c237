"""Runs, API clients and mail servers cannot leak secrets through the daemon, or block it."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from packtrain import Runtime
from support.project_directory import COMMAND
from support.servers import HOST, closed_port, raw_server, silent_server, smtp_server

SECRET = "hunter2hunter2"


@asynccontextmanager
async def start_daemon(project_directory):
    """Yield a client of `packtrain serve`. Its `log` is set after the daemon stops."""
    command = [*COMMAND, "serve", project_directory.path, "--port", "0"]
    with (project_directory / "daemon.log").open("wb") as log_file:
        process = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.PIPE, stderr=log_file
        )
    try:
        url = await anext(
            line.split()[-1].decode() async for line in process.stdout if b"Serving" in line
        )
        token = project_directory.read(".packtrain/state.db-token")
        headers = {"Authorization": f"Bearer {token}"}
        async with aiohttp.ClientSession(f"{url}/api/", headers=headers) as session:
            daemon = SimpleNamespace(session=session, port=int(url.split(":")[-1]), token=token)
            yield daemon
    finally:
        process.terminate()
        await process.communicate()
    assert process.returncode == 0
    daemon.log = project_directory.read("daemon.log")


async def run_job(daemon):
    """Return the id and the events of a complete run."""
    async with daemon.session.post("runs", json={"project": "dw", "job": "nightly"}) as response:
        run_id = (await response.json())["id"]
    async with daemon.session.get(f"runs/{run_id}/events") as response:
        lines = (await response.text()).split("\n\n")[:-1]
    return run_id, [json.loads(line.partition("data: ")[2]) for line in lines]


async def get_deliveries(project_directory):
    command = [*COMMAND, "outbox", "--json", "--state", project_directory / ".packtrain/state.db"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    return json.loads((await process.communicate())[0])


@pytest.fixture
def write_failing_job(project):
    def write_job(*ports):
        connections = {
            f"mail{index}": {"url": f"smtp://{HOST}:{port}", "tls": "none"}
            for index, port in enumerate(ports)
        }
        notifications = {
            name: {"connection": name, "from": "etl@example.com", "to": ["oncall@example.com"]}
            for name in connections
        }
        return project(
            {"t": {"fail": "boom"}},
            {"notify": {"failure": list(notifications)}},
            connections=connections,
            notifications=notifications,
        )

    return write_job


async def test_daemon_masks_worker_output_and_the_cause_of_a_crash(project, project_directory):
    parameters = {"key": {"default": SECRET, "sensitive": True}}
    project({"t": {"python": "leak:print_and_crash"}}, package={"parameters": parameters})
    source = """
        import logging, os, subprocess

        def print_and_crash(ctx):
            key = ctx.parameters["key"]
            print("stdout", key)
            logging.getLogger("library").warning("logging %s", key)
            subprocess.run(["echo", "program", key])
            os.write(2, f"descriptor {key}".encode())
            os._exit(7)
    """
    project_directory.write("leak.py", source)
    async with start_daemon(project_directory) as daemon:
        run_id, _ = await run_job(daemon)
    for source_name in ("stdout", "logging", "program", "descriptor"):
        assert f"worker output text={source_name} ***" in daemon.log
    async with Runtime(state=project_directory / ".packtrain/state.db") as runtime:
        cause = (await runtime.summary(run_id)).error.message
    assert cause.endswith("descriptor ***")
    assert SECRET not in daemon.log + cause


async def test_event_stream_clients_that_never_read_block_nothing(project, project_directory):
    line_count = 2500
    project({"t": {"process": ["seq", "-f", "%04000g", str(line_count)]}})
    with ExitStack() as stalled_clients:
        async with start_daemon(project_directory) as daemon:
            run_id, events = await run_job(daemon)
            request = (
                f"GET /api/runs/{run_id}/events HTTP/1.1\r\nHost: {HOST}\r\n"
                f"Authorization: Bearer {daemon.token}\r\n\r\n"
            )
            for _ in range(5):
                client = stalled_clients.enter_context(socket.socket())
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                client.connect((HOST, daemon.port))
                client.sendall(request.encode())
            async with daemon.session.get("health") as response:
                assert await response.json() == {"status": "ok"}
            async with daemon.session.get(f"runs/{run_id}/events") as response:
                assert (await response.text()).count("\n\n") == len(events)
    numbers = [int(event["message"]) for event in events if event["event"] == "log"]
    assert numbers == list(range(1, line_count + 1))
    assert "ERROR" not in daemon.log


async def test_shutdown_leaves_messages_for_a_hung_mail_server_pending(
    write_failing_job, project_directory
):
    connected = asyncio.Event()

    async def read_without_reply(reader, writer):
        connected.set()
        await reader.read()
        writer.close()

    async with AsyncExitStack() as hung_server, AsyncExitStack() as running_daemon:
        async with smtp_server() as server:
            port = server.port
            write_failing_job(port)
            daemon = await running_daemon.enter_async_context(start_daemon(project_directory))
        await hung_server.enter_async_context(
            await asyncio.start_server(read_without_reply, HOST, port)
        )
        await run_job(daemon)
        await run_job(daemon)
        await connected.wait()
    deliveries = await get_deliveries(project_directory)
    assert [delivery["status"] for delivery in deliveries] == ["pending", "pending"]
    assert all("within 2s" in delivery["error"] for delivery in deliveries)
    async with smtp_server(port=port) as server:
        process = await asyncio.create_subprocess_exec(
            *COMMAND,
            "outbox",
            "--retry",
            cwd=project_directory.path,
            stdout=asyncio.subprocess.DEVNULL,
        )
        await process.wait()
    assert len(server.messages) == 2


async def test_run_delivers_to_a_healthy_server_after_a_broken_one(
    write_failing_job, project_directory
):
    async def close_connection(reader, writer):
        writer.close()

    async with raw_server(close_connection) as broken_port, smtp_server() as server:
        write_failing_job(broken_port, broken_port, broken_port, server.port)
        process = await asyncio.create_subprocess_exec(
            *COMMAND, "run", cwd=project_directory.path, stdout=asyncio.subprocess.DEVNULL
        )
        assert await process.wait() == 1
    assert len(server.messages) == 1
    statuses = [delivery["status"] for delivery in await get_deliveries(project_directory)]
    assert statuses == ["sent", "pending", "pending", "pending"]


@pytest.mark.parametrize(
    ("start_server", "expected_warning"),
    [(closed_port, "connection refused"), (silent_server, "did not complete a login within 5s")],
)
async def test_deploy_warns_of_an_unavailable_mail_server(
    write_failing_job, project_directory, start_server, expected_warning
):
    async with start_server() as port:
        write_failing_job(port)
        process = await asyncio.to_thread(project_directory.run_cli, "deploy")
    assert process.returncode == 0
    warning, confirmation = process.stdout.splitlines()
    assert warning.startswith("warning: ")
    assert expected_warning in warning
    assert confirmation.startswith("Version 1 of dw")
