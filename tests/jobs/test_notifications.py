"""Mail through a real server, and the event log through a real socket."""

import asyncio
import json
import socket
from datetime import datetime, timedelta

import pytest

from packtrain import Runtime
from support.project_directory import COMMAND
from support.servers import HOST, PASSWORD, USER, closed_port, smtp_server

GATE = {"t": {"python": "steps:gate"}}
ONCALL = {"connection": "mail", "from": "etl@example.com", "to": ["oncall@example.com"]}


@pytest.fixture
def write_mail_project(project):
    def write(port, tasks=GATE, job=None, connection=None, **notification):
        mail = {"url": f"smtp://{HOST}:{port}", "tls": "none", **(connection or {})}
        job = {"notify": {"failure": ["oncall"]}, **(job or {})}
        return project(
            tasks, job, connections={"mail": mail}, notifications={"oncall": ONCALL | notification}
        )

    return write


async def run_once(project_directory, **request):
    async with Runtime(state=project_directory / "state.db") as runtime:
        return await runtime.run(project_directory.path, **request)


async def run_cli(project_directory, *arguments):
    """Run a command without blocking the mail server's event loop. Return output and exit code."""
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *arguments, cwd=project_directory.path, **pipes
    )
    return (await process.communicate())[0].decode(), process.returncode


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
@pytest.mark.parametrize("trust", ["ca_file", "allow_invalid_certificate"])
async def test_failure_sends_one_email_after_the_last_retry(
    write_mail_project, project_directory, authority, tls, trust
):
    async with smtp_server(tls, authority) as server:
        connection = {
            "url": f"smtp://{USER}@{HOST}:{server.port}",
            "tls": tls,
            "password": PASSWORD,
        }
        connection[trust] = str(authority.ca_file) if trust == "ca_file" else True
        subject = "[%Status%] %ExecutionPackage% of %Project%"
        job = {"on_failure": "retry_step", "retries": 2}
        write_mail_project(
            server.port, job=job, connection=connection, cc="lead@example.com", subject=subject
        )
        result = await run_once(project_directory)
    (message,), (envelope,) = server.messages, server.envelopes
    assert (message["Subject"], message["From"]) == ("[Fail] nightly of dw", "etl@example.com")
    assert (envelope.rcpt_tos, server.logins) == (
        ["oncall@example.com", "lead@example.com"],
        [(USER, PASSWORD)],
    )
    for expected_text in (
        "Failed task: load/t",
        "the gate is shut",
        f"packtrain resume {result.id}",
    ):
        assert expected_text in message.get_content()
    assert PASSWORD.encode() not in (project_directory / "state.db").read_bytes()


@pytest.mark.parametrize("state", ["state.db", None])
async def test_success_notifies_only_success_recipients(
    write_mail_project, project_directory, state
):
    project_directory.write("open", "")
    async with smtp_server() as server:
        for notify in ({"failure": "oncall"}, {"success": "oncall"}):
            async with Runtime(state=state and project_directory / state) as runtime:
                await runtime.run(write_mail_project(server.port, job={"notify": notify}))
    assert [message["Subject"] for message in server.messages] == ["dw: nightly Success"]


@pytest.mark.parametrize(
    ("server_tls", "connection", "expected_text"),
    [
        ("starttls", {"tls": "starttls"}, "certificate cannot be trusted"),
        ("none", {"tls": "starttls", "password": PASSWORD}, "does not offer STARTTLS"),
        ("none", {"tls": "none", "password": PASSWORD}, "sent in clear"),
    ],
)
async def test_delivery_error_is_printed_and_does_not_fail_the_run(
    write_mail_project, project_directory, authority, server_tls, connection, expected_text
):
    project_directory.write("open", "")
    async with smtp_server(server_tls, authority) as server:
        connection = connection | {"url": f"smtp://{USER}@{HOST}:{server.port}"}
        write_mail_project(
            server.port, job={"notify": {"success": "oncall"}}, connection=connection
        )
        output, code = await run_cli(project_directory, "run")
    assert (code, expected_text in output, server.logins) == (0, True, [])


async def test_outbox_retains_message_while_server_is_down(write_mail_project, project_directory):
    async with closed_port() as port:
        write_mail_project(port)
        await run_once(project_directory)
        (delivery,) = json.loads(
            (await run_cli(project_directory, "outbox", "--json", "--state", "state.db"))[0]
        )
    assert (delivery["status"], "connection refused" in delivery["error"]) == ("pending", True)
    async with smtp_server(port=port) as server:
        output, _ = await run_cli(project_directory, "outbox", "--retry", "--state", "state.db")
    assert (len(server.messages), " sent" in output) == (1, True)


async def test_outbox_retries_only_recipients_with_4xx_reply(write_mail_project, project_directory):
    async with smtp_server() as server:
        server.replies["lead@example.com"] = "451 later"
        write_mail_project(server.port, cc="lead@example.com")
        await run_once(project_directory)
        server.replies.clear()
        await run_cli(project_directory, "outbox", "--retry", "--state", "state.db")
    assert [envelope.rcpt_tos for envelope in server.envelopes] == [
        ["oncall@example.com"],
        ["lead@example.com"],
    ]
    assert len({message["Message-ID"] for message in server.messages}) == 1


async def test_outbox_groups_repeats_and_skips_muted_jobs(write_mail_project, project_directory):
    async with smtp_server() as server:
        write_mail_project(server.port)
        for _ in range(7):
            await run_once(project_directory)
        assert len(server.messages) == 3
        await run_cli(
            project_directory, "mute", ".", "nightly", "--for", "1h", "--state", "state.db"
        )
        await run_once(project_directory)
        output, _ = await run_cli(project_directory, "outbox", "--retry", "--state", "state.db")
    assert (len(server.messages), "muted" in output) == (4, True)
    assert "failed 4 more times" in server.messages[-1].get_content()


@pytest.mark.parametrize("via", [["event_log"], ["email", "event_log"]])
async def test_event_log_receives_one_line(write_mail_project, project_directory, via):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(address := f"\0packtrain-test-{id(syslog)}")
        async with smtp_server() as server:
            write_mail_project(server.port, via=via, syslog=address)
            await run_once(project_directory)
        line = syslog.recv(4096, socket.MSG_DONTWAIT).decode()
    assert line.startswith("<11>packtrain: dw: nightly Fail. The job nightly of dw failed.")
    assert ("\n" in line, len(server.messages)) == (False, len(via) - 1)


async def test_finish_by_sends_late_notification(write_mail_project, project_directory):
    scheduled = datetime.now().astimezone() - timedelta(hours=2)
    job = {"finish_by": f"{scheduled + timedelta(hours=1):%H:%M}"}
    async with smtp_server() as server:
        write_mail_project(
            server.port, {"t": {"wait": {"file": "go", "every": "5ms", "stable_for": 0}}}, job
        )
        run = asyncio.create_task(run_once(project_directory, scheduled_time=scheduled))
        await server.arrived.wait()
        project_directory.write("go", "")
        assert (await run).status == "succeeded"
    assert [message["Subject"] for message in server.messages] == ["dw: nightly Late"]


async def test_notify_sends_test_message_and_validate_rejects_invalid_address(
    write_mail_project, project_directory, runtime
):
    async with smtp_server() as server:
        write_mail_project(server.port)
        assert await run_cli(project_directory, "notify", ".", "oncall") == (
            "Sent a test of oncall\n",
            0,
        )
        (problem,) = await runtime.validate(write_mail_project(server.port, to="not an address"))
    assert ("not a mail address" in problem.message, len(server.messages)) == (True, 1)
    write_mail_project(server.port)
    assert (await run_cli(project_directory, "notify", ".", "oncall"))[1] == 1


async def test_outbox_retry_uses_current_settings_and_skips_discarded_messages(
    write_mail_project, project_directory
):
    async with smtp_server() as server:
        write_mail_project(server.port, connection={"tls": "starttls"})
        await run_once(project_directory)
        await run_once(project_directory)
        write_mail_project(server.port, to="new@example.com")
        project_directory.write("open", "")
        assert (
            "not delivered"
            not in (await run_cli(project_directory, "run", "--state", "state.db"))[0]
        )
        output, _ = await run_cli(
            project_directory,
            "outbox",
            "--discard",
            "1",
            "--retry",
            "--json",
            "--state",
            "state.db",
        )
    assert [delivery["status"] for delivery in json.loads(output)] == ["sent", "discarded"]
    assert [envelope.rcpt_tos for envelope in server.envelopes] == [["new@example.com"]]


@pytest.mark.parametrize("edit", [None, "half: [written"])
async def test_outbox_retry_keeps_the_connection_override_of_its_run(
    write_mail_project, project_directory, edit
):
    async with closed_port() as port:
        write_mail_project(port, connection={"tls": "starttls"})
        await run_once(
            project_directory, connections={"mail": {"url": f"smtp://{HOST}:{port}", "tls": "none"}}
        )
    if edit:
        project_directory.write("project.yaml", edit)
    async with smtp_server(port=port) as server:
        await run_cli(project_directory, "outbox", "--retry", "--state", "state.db")
    assert len(server.messages) == 1


async def test_email_has_next_step_hint_and_page_link(write_mail_project, project_directory):
    async with smtp_server() as server:
        write_mail_project(
            server.port, job={"after_failure": "hold"}, page="https://example.com/etl/"
        )
        result = await run_once(project_directory)
    for expected_text in (
        "The job is on hold",
        f"Page: https://example.com/etl/#/runs/{result.id}",
    ):
        assert expected_text in server.messages[0].get_content()
