"""The command `serve`."""

import asyncio
import errno
import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import uvicorn

from packtrain.cli import options, output, signals, state_paths
from packtrain.cli.subcommands.catalog import deploy_and_report
from packtrain.daemon.api.signed_tokens import CredentialSigner
from packtrain.daemon.host import Daemon
from packtrain.daemon.service import has_leader
from packtrain.errors import RefusedError
from packtrain.log import LOGGER_NAME
from packtrain.model.base.field_types import to_seconds
from packtrain.runtime import Runtime
from packtrain.runtime.services.deployment import load_project
from packtrain.state.secret_cipher import read_or_create_secret

_DRAIN_SECONDS = 1.0
_LISTEN_RETRY_SECONDS = 0.25


class _Listener:
    """The server socket for `host` and `port`. A standby may have to wait for the leader's port."""

    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self.socket: socket.socket | None = None
        self._port = port

    def open(self, *, is_optional: bool) -> None:
        """Listen, or raise RefusedError. If `is_optional`, an address in use is not an error."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            self.socket = socket.create_server((self.host, self._port), family=family)
        except OSError as error:
            if not (is_optional and error.errno == errno.EADDRINUSE):
                message = f"cannot listen on {self.host}:{self._port}: {error.strerror}"
                raise RefusedError(message) from None

    async def wait_until_open(self, stop: asyncio.Event) -> bool:
        """Listen as soon as the address is free. Return False if `stop` is set before that."""
        if self.socket is None:
            output.print_line(f"Standing by until {self.host}:{self._port} is free")
        while self.socket is None and not stop.is_set():
            await asyncio.sleep(_LISTEN_RETRY_SECONDS)
            self.open(is_optional=True)
        return self.socket is not None

    def close(self) -> None:
        if self.socket:
            self.socket.close()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.exit_requested = asyncio.Event()

    async def main_loop(self) -> None:
        """Tick once a second, to update the Date header. uvicorn's ten ticks cost idle CPU time."""
        while not self.exit_requested.is_set():
            await self.on_tick(0)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exit_requested.wait(), 1)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles signals, so that the API stays up while runs drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort the connections that are still open after `_DRAIN_SECONDS`.

        A client that does not read its response would otherwise never let its connection close.
        """
        timer = asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._abort_connections)
        try:
            await super().shutdown(sockets)
        finally:
            timer.cancel()

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@click.command()
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8750, type=click.IntRange(0, 65535), show_default=True)
@click.option(
    "--allow-host", "allow_hosts", multiple=True, metavar="NAME", help="Answer to this name too."
)
@click.option("--env", metavar="NAME", help="The environment to deploy DIR with, the first time.")
@click.option("--max-runs", default=32, type=click.IntRange(1), show_default=True)
@click.option("--grace", default="30s", type=to_seconds, metavar="DURATION", show_default=True)
@click.option("--standby", is_flag=True, help="If a daemon is active, take over when it exits.")
@options.keep_history
@options.state
def serve(
    directory: Path | None,
    state: Path | None,
    env: str | None,
    host: str,
    port: int,
    allow_hosts: tuple[str, ...],
    standby: bool,
    **settings: Any,
) -> None:
    """Run the schedules of the deployed projects, the web page and the HTTP API."""
    if not (directory or state):
        directory = Path()
    state = state or state_paths.prepare_state_file(directory or Path())
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger(LOGGER_NAME).addHandler(handler)
    logging.getLogger(LOGGER_NAME).setLevel(logging.INFO)

    @options.run_async
    async def deploy_and_serve() -> None:
        if directory:
            await _deploy_if_new(directory, state, env, standby)
        stop = _install_stop_handlers()
        environment_token = os.environ.pop("PACKTRAIN_TOKEN", None)  # workers must not inherit it
        async with Daemon(state, **settings) as daemon:
            if not (standby or daemon.is_leader):
                raise _create_second_daemon_error(state)
            if await listener.wait_until_open(stop):
                await _serve(daemon, state, listener, allow_hosts, environment_token, stop)

    with closing(_Listener(host, port)) as listener:
        listener.open(is_optional=standby)
        deploy_and_serve()


def _create_second_daemon_error(state: Path) -> RefusedError:
    return RefusedError(
        f"another daemon is serving {state.resolve()}; use --standby to take over when it exits"
    )


def _install_stop_handlers() -> asyncio.Event:
    """Return an event that SIGINT and SIGTERM set."""
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(stop.set))
    return stop


async def _deploy_if_new(directory: Path, state: Path, env: str | None, standby: bool) -> None:
    """Deploy `directory` with `env`, unless the catalog already has a version of its project."""
    absolute_path = directory.resolve()  # noqa: ASYNC240
    async with Runtime(state=state) as runtime:
        repository = runtime.launcher.require_repository()
        if has_leader(repository) and not standby:
            raise _create_second_daemon_error(state)
        versions = await repository.catalog.list_versions()
        # Match by path first, so that an invalid edit there cannot keep the daemon from starting.
        matches = [version for version in versions if Path(version.folder) == absolute_path]
        if not matches:
            project = await load_project(runtime.launcher, directory)
            matches = [version for version in versions if version.project == project.name]
        if not matches:
            await deploy_and_report(runtime, directory, env or None, offline=False)
            return
        names = {version.project for version in matches}
        served = [
            version for version in versions if version.is_current and version.project in names
        ]
        if not served:
            output.print_error(f"warning: {matches[0].project} was undeployed, so it is not served")
        elif env and env != served[0].env:
            raise RefusedError(f"{served[0].project} is deployed already; use deploy --env {env}")


async def _serve(
    daemon: Daemon,
    state: Path,
    listener: _Listener,
    allow_hosts: tuple[str, ...],
    environment_token: str | None,
    stop: asyncio.Event,
) -> None:
    assert listener.socket
    host = listener.host
    token = environment_token or _read_or_create_token(Path(f"{state}-token"))
    app = daemon.app(token, allow_hosts=(host, *allow_hosts))
    config = uvicorn.Config(
        app, lifespan="off", log_config=None, ws="none", timeout_graceful_shutdown=3
    )
    server = _Server(config)
    server_task = asyncio.create_task(server.serve([listener.socket]))
    address = f"[{host}]" if ":" in host else host
    url = f"http://{address}:{listener.socket.getsockname()[1]}"
    output.print_line(f"Serving on {url}")
    output.print_line(
        f"Sign in within an hour at {url}/{CredentialSigner(token).create_sign_in_link()}"
    )
    if environment_token:
        output.print_line("The token is PACKTRAIN_TOKEN")
    else:
        output.print_line(f"The token is in {state}-token")
    await stop.wait()
    signal.signal(signal.SIGINT, lambda *_: os._exit(signals.EXIT_CANCELLED))
    output.print_line("Stopping; running tasks may finish first")
    await daemon.drain()
    server.exit_requested.set()
    await server_task


def _read_or_create_token(file: Path) -> str:
    token = read_or_create_secret(file, lambda: secrets.token_urlsafe(32).encode())
    return token.decode().strip()
