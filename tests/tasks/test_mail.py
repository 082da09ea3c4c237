import json
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packtrain import DefinitionError
from packtrain.smtp import MailError, SmtpServer, compose_message, parse_addresses
from support.servers import HOST, PASSWORD, USER, closed_port, silent_server, smtp_server

MAIL_SETTINGS = {
    "from": "etl@example.com",
    "to": "ops@example.com",
    "subject": "Loaded",
    "body": "Done.",
}


def get_relay_settings(port):
    return {"url": f"smtp://{HOST}:{port}", "tls": "none"}


def get_tls_settings(port, authority, **overrides):
    url = f"smtp://{USER}@localhost:{port}"
    return {"url": url, "password": PASSWORD, "ca_file": str(authority.ca_file), **overrides}


def make_message(subject="Loaded"):
    [sender, to] = parse_addresses("etl@example.com; ops@example.com")
    return compose_message(sender=sender, to=[to], subject=subject, text="Done.")


@pytest.fixture
async def mailbox():
    async with smtp_server() as mailbox:
        yield mailbox


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
async def test_tls_login_succeeds_and_leaves_no_thread(project_directory, authority, tls):
    async with smtp_server(tls, authority) as mailbox:
        threads = set(threading.enumerate())
        await project_directory.run_task(
            "mail", MAIL_SETTINGS, server=get_tls_settings(mailbox.port, authority, tls=tls)
        )
        assert set(threading.enumerate()) <= threads
    assert set(mailbox.logins) == {(USER, PASSWORD)}
    assert [message.get_content() for message in mailbox.messages] == ["Done.\n"]


async def test_message_contains_all_headers_bodies_and_attachments(project_directory, mailbox):
    project_directory.write("body.txt", "\ufeffŽalia\n.\nend")
    project_directory.write("out/ataskaitą.csv", b"a,b\r\n\xff\x00")
    project_directory.write("out/z.csv.gz", b"z")
    task = {
        "from": "Nightly Löad <etl@example.com>",
        "to": '"Ops; nights, too" <ops@example.com>; b@example.com,',
        "cc": ["jūra@example.com"],
        "bcc": ["secret@example.com"],
        "subject": "Įkelta",
        "body_file": "body.txt",
        "html": "<b>Done</b>",
        "attachments": "out/*",
        "priority": "high",
    }
    await project_directory.run_task("mail", task, server=get_relay_settings(mailbox.port))
    [envelope], [message] = mailbox.envelopes, mailbox.messages
    names = ["ops", "b", "jūra", "secret"]
    assert envelope.rcpt_tos == [f"{name}@example.com" for name in names]
    assert b"secret" not in envelope.content
    assert message["To"].addresses[0].display_name == "Ops; nights, too"
    assert (message["Subject"], message["Importance"]) == ("Įkelta", "high")
    assert message.get_body(["plain"]).get_content() == "Žalia\n.\nend\n"
    assert message.get_body(["html"]).get_content() == "<b>Done</b>\n"
    assert [
        (part.get_filename(), part.get_content_type(), part.get_payload(decode=True))
        for part in message.iter_attachments()
    ] == [
        ("ataskaitą.csv", "text/csv", b"a,b\r\n\xff\x00"),
        ("z.csv.gz", "application/octet-stream", b"z"),
    ]


async def test_password_is_never_sent_without_tls(project_directory, authority, mailbox):
    server = get_tls_settings(mailbox.port, authority)
    assert "does not offer STARTTLS" in await project_directory.expect_task_failure(
        "mail", MAIL_SETTINGS, server=server
    )
    assert "in clear" in await project_directory.expect_task_failure(
        "mail", MAIL_SETTINGS, server=server | {"tls": "none"}
    )
    assert not mailbox.logins


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
async def test_certificate_is_verified_by_default(project_directory, authority, tls):
    async with smtp_server(tls, authority) as mailbox:
        server = get_tls_settings(mailbox.port, authority, tls=tls, ca_file=None)
        with pytest.raises(MailError, match="certificate cannot be trusted") as caught:
            await SmtpServer(**server).send(make_message(), project_directory.path)
        assert not caught.value.is_transient
        assert not mailbox.logins
        await project_directory.run_task(
            "mail", MAIL_SETTINGS, server=server | {"allow_invalid_certificate": True}
        )


@pytest.mark.parametrize(
    ("server_tls", "client_tls"), [("starttls", "implicit"), ("implicit", "starttls")]
)
async def test_tls_mode_mismatch_error_names_setting(
    project_directory, authority, server_tls, client_tls
):
    async with smtp_server(server_tls, authority) as mailbox:
        server = get_tls_settings(mailbox.port, authority, tls=client_tls, timeout=0.3)
        assert f"set tls: {server_tls}" in await project_directory.expect_task_failure(
            "mail", MAIL_SETTINGS, server=server
        )


def test_port_465_needs_implicit_tls():
    with pytest.raises(ValueError, match="set tls: implicit"):
        SmtpServer(url="smtp://mail.example.com:465")


async def test_wrong_password_fails_validation(project_directory, authority):
    async with smtp_server("starttls", authority) as mailbox:
        server = get_tls_settings(mailbox.port, authority, password="not-the-one")
        assert "refused the login of 'etl': 535" in await project_directory.expect_task_failure(
            "mail", MAIL_SETTINGS, server=server
        )
    assert not project_directory.started


async def test_rejected_recipients_are_reported_and_retry_skips_delivered(
    project_directory, mailbox
):
    mailbox.replies["gone@example.com"] = "550 no such user"
    task = MAIL_SETTINGS | {"cc": "gone@example.com"}
    message = await project_directory.expect_task_failure(
        "mail", task, server=get_relay_settings(mailbox.port), retries=2, retry_wait=0
    )
    assert "refused gone@example.com (550 no such user)" in message
    assert [envelope.rcpt_tos for envelope in mailbox.envelopes] == [["ops@example.com"]]


@pytest.mark.parametrize("step", ["ops@example.com", "DATA"])
@pytest.mark.parametrize(("reply", "is_transient"), [("451 later", True), ("554 never", False)])
async def test_smtp_reply_code_determines_whether_error_is_transient(
    project_directory, mailbox, step, reply, is_transient
):
    mailbox.replies[step] = reply
    with pytest.raises(MailError, match=reply) as caught:
        await SmtpServer(**get_relay_settings(mailbox.port)).send(
            make_message(), project_directory.path
        )
    assert caught.value.is_transient == is_transient


@pytest.mark.parametrize(
    ("server", "message"), [(closed_port, "connection refused"), (silent_server, "within 0.1s")]
)
async def test_unreachable_server_is_transient_error(project_directory, server, message):
    async with server() as port:
        with pytest.raises(MailError, match=message) as caught:
            await SmtpServer(**get_relay_settings(port)).send(
                make_message(), project_directory.path, time_limit=0.1
            )
    assert caught.value.is_transient


@settings(max_examples=40)
@given(st.lists(st.text(max_size=90) | st.sampled_from(["\r\n", "Bcc: x@y.z", "=?", "?="])))
@example(["ok\r\nBcc: x@example.com\r\n\r\nbody"])
@example(["=?utf-8?q?ok=0D=0ABcc:_x@example.com?="])
async def test_subject_cannot_inject_headers(project_directory, parts):
    async with smtp_server() as mailbox:
        await SmtpServer(**get_relay_settings(mailbox.port)).send(
            make_message("".join(parts)), project_directory.path
        )
    [message] = mailbox.messages
    assert message.keys() == make_message().keys()
    assert message.get_content() == "Done.\n"


@pytest.mark.parametrize(
    "to",
    [
        "ops",
        "a@example.com b@example.com",
        "a@example.com\r\nBcc: x@example.com",
        "=?utf-8?q?a=0ABcc:_x?= <a@example.com>",
        "a@",
        "<",
        " ; ",
    ],
)
async def test_invalid_addresses_are_rejected(project_directory, to):
    with pytest.raises(DefinitionError, match=r"not a mail address|no recipient"):
        await project_directory.run_task("mail", MAIL_SETTINGS | {"to": to, "connection": "none"})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"attachments": ["report.csv"]}, "report.csv does not exist; if an earlier task"),
        ({"attachments": ["."]}, "is not a file"),
        ({"attachments": ["huge"]}, "may hold 64 MB"),
        ({"html_file": "latin.html"}, "name its 'encoding'"),
    ],
)
async def test_invalid_files_are_rejected(project_directory, mailbox, task, message):
    project_directory.write("latin.html", b"\xe9")
    with project_directory.write("huge", "").open("wb") as huge:
        huge.truncate(65 << 20)
    assert message in await project_directory.expect_task_failure(
        "mail", MAIL_SETTINGS | task, server=get_relay_settings(mailbox.port)
    )
    assert not mailbox.envelopes


async def test_unreachable_server_does_not_block_other_tasks(project_directory):
    package = {
        "tasks": {"load": {"wait": 0}, "tell": {"mail": MAIL_SETTINGS | {"connection": "mail"}}}
    }
    async with closed_port() as port:
        result = await project_directory.run(
            json.dumps(package), connections={"mail": get_relay_settings(port)}
        )
    assert [result.tasks[name].status for name in ("load", "tell")] == ["succeeded", "failed"]


async def test_international_domain_needs_no_smtputf8(project_directory):
    task = MAIL_SETTINGS | {"from": "etl@bücher.example", "to": "Jörg <info@Straße.example>"}
    async with smtp_server(has_smtputf8=False) as mailbox:
        server = get_relay_settings(mailbox.port)
        await project_directory.run_task("mail", task | {"bcc": "b@müller.example"}, server=server)
        message = await project_directory.expect_task_failure(
            "mail", task | {"cc": "jūra@example.com"}, server=server
        )
    [envelope] = mailbox.envelopes
    assert envelope.mail_from == "etl@xn--bcher-kva.example"
    assert envelope.rcpt_tos == ["info@xn--strae-oqa.example", "b@xn--mller-kva.example"]
    assert mailbox.messages[0]["To"] == "Jörg <info@xn--strae-oqa.example>"
    assert "does not offer SMTPUTF8" in message
    assert "jūra@example.com" in message


def list_addresses(names):
    return [f"{name}@example.com" for name in names]


@pytest.mark.parametrize("code", [452, 552])
async def test_recipients_over_limit_get_further_transactions(project_directory, mailbox, code):
    mailbox.max_recipients = 2
    mailbox.limit_reply = f"{code} Too many recipients"
    mailbox.replies["x@example.com"] = "452 Mailbox full"
    task = MAIL_SETTINGS | {"to": list_addresses("abcxde")}
    message = await project_directory.expect_task_failure(
        "mail", task, server=get_relay_settings(mailbox.port), retries=1
    )
    assert "refused x@example.com (452 Mailbox full)" in message
    received = [envelope.rcpt_tos for envelope in mailbox.envelopes]
    assert received == [list_addresses(names) for names in ("ab", "c", "de")]


async def test_failure_in_later_transaction_repeats_no_recipient(project_directory, mailbox):
    class DisconnectOnce(dict):
        def __getitem__(self, address):
            return self.pop(address)

    mailbox.max_recipients = 2
    mailbox.replies = DisconnectOnce({"d@example.com": "421 Shutting down"})
    task = MAIL_SETTINGS | {"to": list_addresses("abcd")}
    server = get_relay_settings(mailbox.port)
    await project_directory.run_task("mail", task, server=server, retries=1)
    received = [envelope.rcpt_tos for envelope in mailbox.envelopes]
    assert received == [list_addresses("ab"), list_addresses("cd")]

    mailbox.replies["d@example.com"] = "421 Shutting down"
    with pytest.raises(MailError, match="421 Shutting down") as caught:
        await SmtpServer(**server).send(
            make_message(), project_directory.path, recipients=task["to"]
        )
    assert caught.value.is_transient
    assert list(caught.value.rejected_recipients) == list_addresses("cd")
