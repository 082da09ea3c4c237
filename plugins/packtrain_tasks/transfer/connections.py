"""The settings of FTP, FTPS and SFTP connections."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import model_validator

from packtrain import TaskError
from packtrain.concurrency import run_in_thread
from packtrain.contracts.network_connection import ServerConnection, TlsServerConnection
from packtrain.model import Text
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.common.settings import OneOrMore
from packtrain_tasks.common.text import Encoding
from packtrain_tasks.transfer.client import FileClient, ThreadRunner
from packtrain_tasks.transfer.ftp import FtpClient
from packtrain_tasks.transfer.host_keys import HostKeyVerifier
lazy from packtrain_tasks.transfer.sftp import SftpClient


class FileServer(ServerConnection):
    """The settings of a server that the `transfer` task can use."""

    encoding: Encoding = "utf-8"
    """The encoding of file names."""

    @abstractmethod
    def create_client(self, project_directory: Path, in_thread: ThreadRunner) -> FileClient:
        """Return a client that is not logged in. This reads files, so call it in a thread."""

    def resolve_path(self, path: str) -> PurePosixPath:
        """Resolve `path` against the URL's path. A relative result starts at the login's home."""
        return PurePosixPath(unquote(urlsplit(self.url).path), path)

    async def check(self, folder: Path) -> None:
        async with self.open_client(folder, run_in_thread):
            pass

    @asynccontextmanager
    async def open_client(
        self, project_directory: Path, in_thread: ThreadRunner
    ) -> AsyncIterator[FileClient]:
        """Yield a logged-in client. Key and certificate paths start at `project_directory`."""
        client: FileClient = await in_thread(self.create_client, project_directory, in_thread)
        with client.translate_errors("connect"):
            server_socket = await self.open_socket()
        with server_socket:
            try:
                with client.translate_errors(f"log in as '{self.user or 'anonymous'}'"):
                    await client.log_in(server_socket)
                yield client
            finally:
                await client.close()


class FtpServer(FileServer, TlsServerConnection):
    """An FTP server: `ftp://user@host`, or `ftps://` for TLS."""

    tls: Literal["starttls", "implicit"] | None = None

    @property
    def default_port(self) -> int:
        return 990 if self.tls == "implicit" else 21

    @model_validator(mode="after")
    def _validate_tls(self) -> Self:
        if self.scheme == "ftp" and (self.tls or self.ca_file):
            raise ValueError("ftp:// has no TLS; write ftps://")
        if self.port == 990 and self.tls != "implicit":
            raise ValueError("port 990 uses TLS from the first byte; use ftps:// and tls: implicit")
        return self

    def create_client(self, project_directory: Path, in_thread: ThreadRunner) -> FileClient:
        tls_context = None
        if self.scheme == "ftps":
            tls_context = self.create_tls_context(project_directory)
        is_implicit_tls = self.tls == "implicit"
        return FtpClient(
            self, in_thread, tls_context, is_implicit_tls=is_implicit_tls, encoding=self.encoding
        )


class SftpServer(FileServer):
    """An SFTP server: `sftp://user@host`."""

    key_file: PathText | None = None
    host_key: Annotated[tuple[Text, ...], OneOrMore] = ()
    known_hosts: PathText = "~/.ssh/known_hosts"

    @property
    def default_port(self) -> int:
        return 22

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if not self.user:
            raise ValueError("expected a user, as in sftp://user@host")
        if not (self.effective_password or self.key_file):
            raise ValueError("expected a 'password' or a 'key_file'")
        return self

    def create_client(self, project_directory: Path, in_thread: ThreadRunner) -> FileClient:
        if not find_spec("asyncssh"):
            raise TaskError("SFTP needs an extra: pip install 'packtrain[transfer]'")
        known_hosts = project_directory / Path(self.known_hosts).expanduser()
        verifier = HostKeyVerifier(self.host, self.port, self.host_key, known_hosts)
        key_file = None
        if self.key_file:
            key_file = project_directory / Path(self.key_file).expanduser()
        return SftpClient(self, in_thread, verifier, key_file, encoding=self.encoding)
