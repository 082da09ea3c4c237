"""Real mail, web and file servers on loopback. Each is an async context manager."""

import asyncio
import logging
import os
import socket
import ssl
import threading
from contextlib import asynccontextmanager
from email import message_from_bytes, policy
from types import SimpleNamespace

import asyncssh
import trustme
from aiohttp import web
from aiosmtpd.smtp import SMTP, AuthResult
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

HOST = "127.0.0.1"
USER = "etl"
PASSWORD = "s3cr:et/p@ss#"


class Authority:
    """A certificate authority and its loopback certificate, written to `directory`."""

    def __init__(self, directory):
        authority = trustme.CA()
        self.ca_file = directory / "ca.pem"
        self.server_file = directory / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert(HOST, "localhost")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.server_file)
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate.configure_cert(self.context)


@asynccontextmanager
async def closed_port():
    """Yield a port that is bound but not listening, so that connections to it fail."""
    with socket.socket() as bound_socket:
        bound_socket.bind((HOST, 0))
        yield bound_socket.getsockname()[1]


@asynccontextmanager
async def raw_server(handle):
    """`await handle(reader, writer)` for each connection. Yields the port."""
    handlers = set()

    async def serve(reader, writer):
        handlers.add(asyncio.current_task())
        try:
            await handle(reader, writer)
        except OSError, asyncio.IncompleteReadError, asyncio.CancelledError:
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, HOST, 0) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            for handler in handlers:
                handler.cancel()
            await asyncio.gather(*handlers)


def silent_server():
    """Return a server that accepts connections and never replies."""
    return raw_server(lambda reader, writer: reader.read())


class Mailbox:
    """Records what an SMTP server receives. `replies` maps an address or "DATA" to an error reply."""

    def __init__(self):
        self.port = 0
        self.arrived = asyncio.Event()
        self.envelopes = []
        self.logins = []
        self.replies = {}
        self.max_recipients = None
        self.limit_reply = "452 Too many recipients"

    @property
    def messages(self):
        contents = (envelope.content.replace(b"\r\n", b"\n") for envelope in self.envelopes)
        return [message_from_bytes(content, policy=policy.default) for content in contents]

    def authenticate(self, server, session, envelope, mechanism, credentials):
        self.logins.append((credentials.login.decode(), credentials.password.decode()))
        return AuthResult(success=self.logins[-1] == (USER, PASSWORD), handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if address in self.replies:
            return self.replies[address]
        if len(envelope.rcpt_tos) == self.max_recipients:
            return self.limit_reply
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        if "DATA" in self.replies:
            return self.replies["DATA"]
        self.envelopes.append(envelope)
        self.arrived.set()
        return "250 OK"


@asynccontextmanager
async def smtp_server(tls="none", authority=None, port=0, *, has_smtputf8=True):
    mailbox = Mailbox()
    sessions = []
    logging.getLogger("mail.log").setLevel(logging.CRITICAL)

    def create_session():
        session = SMTP(
            mailbox,
            hostname="localhost",
            tls_context=authority.context if tls == "starttls" else None,
            authenticator=mailbox.authenticate,
            auth_require_tls=False,
            enable_SMTPUTF8=has_smtputf8,
        )
        sessions.append(session)
        return session

    context = authority.context if tls == "implicit" else None
    loop = asyncio.get_running_loop()
    async with await loop.create_server(create_session, HOST, port, ssl=context) as server:
        mailbox.port = server.sockets[0].getsockname()[1]
        try:
            yield mailbox
        finally:
            for session in sessions:
                if session.transport:
                    session.transport.abort()
            await asyncio.sleep(0.005)


@asynccontextmanager
async def web_server(handle=None, authority=None):
    """`await handle(request)` answers everything. Yields its `url` and the `requests` it saw."""
    site = SimpleNamespace(requests=[])

    async def serve(request):
        recorded_request = SimpleNamespace(
            method=request.method,
            target=request.raw_path,
            headers=request.headers,
            body=await request.content.read(),
        )
        site.requests.append(recorded_request)
        return await handle(request) if handle else web.Response(text="ok")

    runner = web.ServerRunner(web.Server(serve, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, 0, ssl_context=authority and authority.context).start()
        site.port = runner.addresses[0][1]
        site.url = f"{'https' if authority else 'http'}://{HOST}:{site.port}"
        yield site
    finally:
        await runner.cleanup()


class _ImplicitTlsHandler(TLS_FTPHandler):
    def handle(self):
        self.secure_connection(self.ssl_context)

    def handle_ssl_established(self):
        super().handle()


@asynccontextmanager
async def ftp_server(root, tls=None, authority=None, **overrides):
    """Yields the settings of a connection. `overrides` become attributes of the handler."""
    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    authorizer = DummyAuthorizer()
    authorizer.add_user(USER, PASSWORD, str(root), perm="elradfmw")
    attributes = {"authorizer": authorizer, "auth_failed_timeout": 0.001, **overrides}
    settings = {"password": PASSWORD}
    if tls:
        attributes |= {"certfile": str(authority.server_file), "tls_data_required": True}
        settings |= {"ca_file": str(authority.ca_file), "tls": tls}
    base = {None: FTPHandler, "starttls": TLS_FTPHandler, "implicit": _ImplicitTlsHandler}[tls]
    server = FTPServer((HOST, 0), type("Handler", (base,), attributes), ioloop=IOLoop())
    stop_event = threading.Event()

    def serve():
        while not stop_event.is_set():
            server.ioloop.loop(0.005, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve, name="ftp server")
    thread.start()
    try:
        yield {"url": f"{'ftps' if tls else 'ftp'}://{USER}@{HOST}:{server.address[1]}", **settings}
    finally:
        stop_event.set()
        thread.join()


class _PasswordServer(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == (USER, PASSWORD)


def new_key(kind="ssh-ed25519"):
    return asyncssh.generate_private_key(kind)


@asynccontextmanager
async def sftp_server(root, host_keys=(), client_key=None, **overrides):
    """Yields the settings of a connection. `overrides` become methods of the file server."""
    host_keys = host_keys or [new_key()]
    files = type("Files", (asyncssh.SFTPServer,), overrides)
    authorized_key = (client_key or new_key()).export_public_key().decode()
    async with await asyncssh.listen(
        HOST,
        0,
        config=None,
        gss_host=None,
        server_factory=_PasswordServer,
        server_host_keys=host_keys,
        authorized_client_keys=asyncssh.import_authorized_keys(authorized_key),
        sftp_factory=lambda channel: files(channel, chroot=os.fsencode(root)),
    ) as server:
        yield {
            "url": f"sftp://{USER}@{HOST}:{server.get_port()}",
            "password": PASSWORD,
            "host_key": host_keys[0].get_fingerprint(),
        }
    await asyncio.sleep(0.005)
