"""The SFTP client, on asyncssh."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

import asyncssh

from packtrain import TaskError
from packtrain.concurrency import flatten_exception_group
from packtrain.contracts.network_connection import ServerConnection
from packtrain_tasks.common import paths
from packtrain_tasks.transfer.client import (
    FileClient,
    PathStatus,
    ProgressCallback,
    RenameUnsupportedError,
    ThreadRunner,
)
from packtrain_tasks.transfer.host_keys import HostKeyVerifier

_BLOCK_BYTES = 32768  # the largest request that every server must accept
_WINDOW_BYTES = 64 * _BLOCK_BYTES  # the requests of one window are in flight together

# The order selects which key a server presents, so changing it invalidates pinned fingerprints.
_HOST_KEY_ALGORITHMS = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
)
# GCM is the fastest. CBC is last, for servers that have nothing else.
_CIPHERS = "aes*-gcm@openssh.com,chacha20-poly1305@openssh.com,aes*-ctr,aes???-cbc,3des-cbc"


class _HostKeyCallback(asyncssh.SSHClient):
    """Delegates host key validation to `verifier`, and retains its error."""

    def __init__(self, verifier: HostKeyVerifier) -> None:
        self._verifier = verifier
        self.error: TaskError | None = None

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        algorithm, encoded_key, *_ = key.export_public_key().decode().split()
        try:
            self._verifier.verify_key(algorithm, encoded_key)
        except TaskError as error:
            self.error = error
            return False
        return True


class SftpClient(FileClient):
    """An SFTP login with `key_file`, the server's password, or both. The constructor blocks.

    The server's `timeout` limits the wait for each reply, not the duration of a transfer.
    """

    protocol_errors = (asyncssh.Error, OSError, EOFError, ValueError)
    rejection_errors = (
        asyncssh.SFTPFailure,
        asyncssh.SFTPNoSuchFile,
        asyncssh.SFTPOpUnsupported,
        asyncssh.SFTPPermissionDenied,
    )

    _sftp: asyncssh.SFTPClient

    def __init__(
        self,
        server: ServerConnection,
        in_thread: ThreadRunner,
        verifier: HostKeyVerifier,
        key_file: Path | None,
        *,
        encoding: str,
    ) -> None:
        super().__init__(server, in_thread)
        self._encoding = encoding
        self._verifier = verifier
        self._password = server.effective_password or None
        self._client_keys: Sequence[asyncssh.SSHKeyPair] | None = None
        if key_file:
            self._load_key_file(key_file)
        self._connection: asyncssh.SSHClientConnection | None = None

    def _load_key_file(self, key_file: Path) -> None:
        """Load the private key. If it is encrypted, the password is its passphrase."""
        with paths.translate_os_errors(f"read the key_file {key_file}"):
            with suppress(ValueError):
                self._client_keys = asyncssh.load_keypairs([str(key_file)])
                return
            with suppress(ValueError):
                self._client_keys = asyncssh.load_keypairs([str(key_file)], self._password)
                self._password = None  # a passphrase must not be sent to the server
                return
        raise TaskError(
            f"cannot read the key_file {key_file}: expected a private key in OpenSSH or PEM form, "
            "with its passphrase, if it has one, as the 'password'"
        )

    async def log_in(self, server_socket: socket.socket) -> None:
        callback = _HostKeyCallback(self._verifier)
        trusted = self._verifier.get_trusted_algorithms()
        algorithms = sorted(_HOST_KEY_ALGORITHMS, key=lambda algorithm: algorithm not in trusted)
        try:
            async with asyncio.timeout(self._server.timeout):
                self._connection = await asyncssh.connect(
                    self._server.host,
                    self._server.port,
                    sock=server_socket,
                    client_factory=lambda: callback,
                    known_hosts=([], [], []),  # trusts no key, so that `callback` decides
                    server_host_key_algs=algorithms,
                    encryption_algs=_CIPHERS,
                    compression_algs=None,
                    username=self._server.user,
                    password=self._password,
                    client_keys=self._client_keys,
                    preferred_auth=("publickey", "password", "keyboard-interactive"),
                    login_timeout=0,
                    utf8_decode_errors="backslashreplace",  # for the text of the server's errors
                    # Nothing but the connection's settings may affect the login.
                    config=None,
                    agent_path=None,
                    gss_host=None,
                    x509_trusted_certs=None,
                )
        except asyncssh.HostKeyNotVerifiable as error:
            raise (callback.error or error) from None
        self._sftp = await self._wait_for_reply(
            self._connection.start_sftp_client(
                path_encoding=self._encoding, path_errors="surrogateescape"
            )
        )

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            await self._connection.wait_closed()

    async def list_names(self, directory: PurePosixPath) -> list[str]:
        return list(await self._list_types(directory))

    async def list_subdirectories(self, directory: PurePosixPath) -> set[str]:
        types = await self._list_types(directory)
        return {name for name in types if types[name] == asyncssh.FILEXFER_TYPE_DIRECTORY}

    async def _list_types(self, directory: PurePosixPath) -> dict[str, int]:
        types_by_name = {}
        async with asyncio.timeout(self._server.timeout) as timeout:
            async for entry in self._sftp.scandir(str(directory)):
                types_by_name[str(entry.filename)] = entry.attrs.type
                self._restart_timeout(timeout)
        return types_by_name

    async def get_status(self, path: PurePosixPath) -> PathStatus:
        try:
            attributes = await self._wait_for_reply(self._sftp.stat(str(path)))
        except asyncssh.SFTPNoSuchFile, asyncssh.SFTPNoSuchPath:
            return PathStatus("missing")
        except asyncssh.SFTPPermissionDenied as error:
            return PathStatus("denied", reply=error.reason)
        except (asyncssh.SFTPOpUnsupported, asyncssh.SFTPFailure) as error:
            return PathStatus("unsupported", reply=error.reason)
        if attributes.type == asyncssh.FILEXFER_TYPE_DIRECTORY:
            return PathStatus("directory")
        return PathStatus("file", attributes.size)

    async def is_directory(self, path: PurePosixPath) -> bool:
        status = await self.get_status(path)
        return status.kind == "directory"

    # asyncssh's `get` and `put` would do the local file I/O on the event loop. After an error, the
    # remote file is closed by the disconnection, so as not to wait for an unresponsive server.

    async def download(
        self, path: PurePosixPath, size: int | None, file: Path, on_progress: ProgressCallback
    ) -> int:
        remote_file = await self._wait_for_reply(self._sftp.open(str(path), "rb", block_size=0))
        byte_count = 0
        with await self._in_thread(file.open, "wb") as writer:
            while True:
                window_size = _WINDOW_BYTES
                if size is not None and byte_count <= size:
                    # One more byte than expected, so that the server must confirm the end.
                    window_size = min(window_size, size + 1 - byte_count)
                window = await self._read_window(remote_file, byte_count, window_size)
                await self._in_thread(writer.write, window)
                byte_count += len(window)
                on_progress(len(window))
                if len(window) < window_size:
                    break
        await self._wait_for_reply(remote_file.close())
        return byte_count

    async def _read_window(self, file: asyncssh.SFTPClientFile, start: int, size: int) -> bytes:
        """Read `size` bytes at `start` in concurrent requests, or fewer at the end of `file`."""
        end = start + size
        requests = [
            partial(_read_block, file, offset, min(_BLOCK_BYTES, end - offset))
            for offset in range(start, end, _BLOCK_BYTES)
        ]
        return b"".join(await self._run_concurrently(requests))

    async def upload(self, file: Path, path: PurePosixPath, on_progress: ProgressCallback) -> None:
        remote_file = await self._wait_for_reply(self._sftp.open(str(path), "wb", block_size=0))
        offset = 0
        with await self._in_thread(file.open, "rb") as reader:
            while window := await self._in_thread(reader.read, _WINDOW_BYTES):
                requests = [
                    partial(remote_file.write, window[start : start + _BLOCK_BYTES], offset + start)
                    for start in range(0, len(window), _BLOCK_BYTES)
                ]
                await self._run_concurrently(requests)
                offset += len(window)
                on_progress(len(window))
        await self._wait_for_reply(remote_file.close())

    async def rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        try:
            await self._wait_for_reply(self._sftp.rename(str(path), str(target)))
        except asyncssh.SFTPOpUnsupported as error:
            raise RenameUnsupportedError(error.reason) from None

    async def replace(self, path: PurePosixPath, target: PurePosixPath) -> None:
        try:
            await self._wait_for_reply(self._sftp.posix_rename(str(path), str(target)))
        except asyncssh.SFTPError:  # not every server has this extension
            await super().replace(path, target)

    async def delete(self, path: PurePosixPath) -> None:
        await self._wait_for_reply(self._sftp.remove(str(path)))

    async def make_directory(self, path: PurePosixPath) -> None:
        await self._wait_for_reply(self._sftp.mkdir(str(path)))

    async def remove_directory(self, path: PurePosixPath) -> None:
        await self._wait_for_reply(self._sftp.rmdir(str(path)))

    async def _wait_for_reply[T](self, request: Awaitable[T]) -> T:
        async with asyncio.timeout(self._server.timeout):
            return await request

    async def _run_concurrently[T](self, requests: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
        """Return the results of `requests` in order. Each reply restarts the timeout."""

        async def run_request(request: Callable[[], Awaitable[T]]) -> T:
            result = await request()
            self._restart_timeout(timeout)
            return result

        try:
            async with (
                asyncio.timeout(self._server.timeout) as timeout,
                asyncio.TaskGroup() as group,
            ):
                tasks = [group.create_task(run_request(request)) for request in requests]
        except ExceptionGroup as errors:
            raise flatten_exception_group(errors)[0] from None
        return [task.result() for task in tasks]

    def _restart_timeout(self, timeout: asyncio.Timeout) -> None:
        if not timeout.expired():
            timeout.reschedule(asyncio.get_running_loop().time() + self._server.timeout)


async def _read_block(file: asyncssh.SFTPClientFile, offset: int, size: int) -> bytes:
    """Read `size` bytes at `offset`, in several requests if the server returns fewer."""
    block = b""
    while len(block) < size:
        chunk: bytes = await file.read(size - len(block), offset + len(block))
        if not chunk:  # the end of the file
            break
        block += chunk
    return block
