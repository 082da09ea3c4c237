"""Calls in both directions between a parent and a child process, over any byte stream.

The two ends trust each other, as one program in two processes, so messages are pickled.
"""

import asyncio
import pickle
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from inspect import isawaitable
from itertools import count
from typing import Any, Protocol

import cloudpickle

from packtrain.engine.failures import ReportedError, describe_error
from packtrain.errors import PacktrainError, TaskError, UnresolvedValueError

_HEADER = struct.Struct("!BQQ")  # packet type, request id, payload size
_NO_REPLY = 0  # the request id of a notification


class _PacketType(IntEnum):
    REQUEST = 0
    NOTIFICATION = 1
    CANCEL = 2
    RESULT = 3
    ERROR = 4


class ChannelClosedError(Exception):
    """The other end closed the channel or exited."""


class Writer(Protocol):
    """The methods of `asyncio.StreamWriter` that a `Channel` needs."""

    def write(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...
    def is_closing(self) -> bool: ...


def encode_notification(payload: bytes) -> bytes:
    """Return the packet that `Channel.notify` writes, for a caller that has only the stream."""
    return _encode_packet(_PacketType.NOTIFICATION, _NO_REPLY, payload)


def _encode_packet(packet_type: _PacketType, request_id: int, payload: bytes) -> bytes:
    return _HEADER.pack(packet_type, request_id, len(payload)) + payload


def serialize(value: Any) -> bytes:
    """Pickle `value`, or raise `TaskError`."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise TaskError(f"a value cannot be sent to another process: {error}") from None


def deserialize(payload: bytes) -> Any:
    """Unpickle `payload`, or raise `TaskError`."""
    try:
        return pickle.loads(payload)
    except Exception as error:
        reason = repr(error)
        if "_packtrain_project_" in str(error):
            reason = "it is of a class of the project's own; use lists and dicts"
        raise TaskError(f"a value cannot be read in another process: {reason}") from None


def make_serializable(error: BaseException, task_path: str) -> BaseException:
    """Return a picklable form of `error`, which the task at `task_path` raised.

    packtrain's errors keep their class, since callers act on it. Any other is converted to text.
    """
    if isinstance(error, BaseExceptionGroup):
        members = [make_serializable(member, task_path) for member in error.exceptions]
        return BaseExceptionGroup("", members)
    if isinstance(error, PacktrainError | UnresolvedValueError | asyncio.CancelledError):
        with suppress(TaskError):
            deserialize(serialize(error))
            return error
    return ReportedError(describe_error(error, task_path))


class Channel:
    """One end of a connection, over `reader` and `writer`.

    `handler` receives each message from the other end, and returns the reply or an awaitable of
    it. Messages that it handles synchronously take effect in the order in which they were sent.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: Writer, handler: Callable[[Any], Any]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._handler = handler
        self._request_ids = count(1)
        self._pending_replies: dict[int, asyncio.Future[tuple[int, bytes]]] = {}
        self._running_handlers: dict[int, asyncio.Future[Any]] = {}
        self._is_closed = False

    def notify(self, payload: bytes) -> None:
        """Send the serialized message `payload`, which gets no reply."""
        self._send(_PacketType.NOTIFICATION, _NO_REPLY, payload)

    async def call(self, payload: bytes, on_cancel: Callable[[], Any] | None = None) -> Any:
        """Send the serialized message `payload`, and return the reply or raise the remote error.

        A cancellation is forwarded, calls `on_cancel`, and is raised once the other end stops.
        """
        if self._is_closed:
            raise ChannelClosedError
        request_id = next(self._request_ids)
        reply = asyncio.get_running_loop().create_future()
        self._pending_replies[request_id] = reply
        self._send(_PacketType.REQUEST, request_id, payload)
        try:
            await asyncio.wait([reply])
        except asyncio.CancelledError:
            self._send(_PacketType.CANCEL, request_id, b"")
            if on_cancel:
                on_cancel()
            await asyncio.wait([reply])
            raise
        if reply.cancelled():
            raise ChannelClosedError
        packet_type, reply_payload = reply.result()
        if packet_type == _PacketType.ERROR:
            raise deserialize(reply_payload)
        return deserialize(reply_payload)

    async def listen(self) -> None:
        """Receive packets until the stream ends, then cancel the calls in both directions."""
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    header = await self._reader.readexactly(_HEADER.size)
                    packet_type, request_id, size = _HEADER.unpack(header)
                    payload = await self._reader.readexactly(size)
                    self._receive(packet_type, request_id, payload)
        finally:
            self._is_closed = True
            self._writer.close()
            for future in (*self._pending_replies.values(), *self._running_handlers.values()):
                future.cancel()

    def close(self) -> None:
        self._writer.close()

    def _receive(self, packet_type: int, request_id: int, payload: bytes) -> None:
        if packet_type in (_PacketType.RESULT, _PacketType.ERROR):
            self._pending_replies.pop(request_id).set_result((packet_type, payload))
        elif packet_type == _PacketType.CANCEL:
            if task := self._running_handlers.get(request_id):
                task.cancel()
        else:
            self._reply(request_id, lambda: self._handler(deserialize(payload)))

    def _reply(self, request_id: int, get_result: Callable[[], Any]) -> None:
        """Send the result or the error of `get_result`, after awaiting it if necessary."""
        try:
            result = get_result()
            if isawaitable(result):
                self._reply_when_done(request_id, asyncio.ensure_future(result))
            elif request_id != _NO_REPLY:
                self._send(_PacketType.RESULT, request_id, serialize(result))
        except BaseException as error:
            if request_id != _NO_REPLY:
                self._send(_PacketType.ERROR, request_id, serialize(make_serializable(error, "")))

    def _reply_when_done(self, request_id: int, future: asyncio.Future[Any]) -> None:
        self._running_handlers[request_id] = future
        future.add_done_callback(
            lambda _: self._reply(request_id, self._running_handlers.pop(request_id).result)
        )

    def _send(self, packet_type: _PacketType, request_id: int, payload: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(_encode_packet(packet_type, request_id, payload))
