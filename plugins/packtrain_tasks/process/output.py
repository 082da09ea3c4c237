"""The destinations of a child process's output: the log, or a variable."""

import codecs
from abc import ABC, abstractmethod

lazy import anyio.lowlevel

from packtrain import Context, TaskError
from packtrain_tasks.common.text import MAX_SECRET_LENGTH, find_split_offset

_MAX_LINE_LENGTH = 32_000
_MAX_CAPTURE_SIZE = 64 << 20
_LINES_PER_CHECKPOINT = 500


class OutputSink(ABC):
    """Receives the bytes of the stream `stream_name`, which are text in `encoding`."""

    def __init__(self, ctx: Context, stream_name: str, encoding: str) -> None:
        self.last_line = ""
        self._ctx = ctx
        self._stream_name = stream_name
        self._encoding = encoding

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Consume `data`. Empty `data` signals the end of the stream."""


class LogSink(OutputSink):
    """Logs each line that is not blank, and waits while the log is full."""

    def __init__(self, ctx: Context, stream_name: str, encoding: str) -> None:
        super().__init__(ctx, stream_name, encoding)
        self._decoder = codecs.getincrementaldecoder(encoding)("backslashreplace")
        self._partial_line = ""

    async def write(self, data: bytes) -> None:
        text = self._decoder.decode(data, final=not data)
        if not data:
            text += "\n"
        text = text.replace("\r", "\n").replace("\0", r"\x00")
        *lines, partial_line = (self._partial_line + text).split("\n")
        for line_count, line in enumerate(lines, 1):
            self._log_line(self._log_leading_fragments(line))
            if line_count % _LINES_PER_CHECKPOINT == 0:
                await self._ctx.log.wait_for_capacity()
                await anyio.lowlevel.checkpoint()
        self._partial_line = self._log_leading_fragments(partial_line)
        await self._ctx.log.wait_for_capacity()

    def _log_leading_fragments(self, line: str) -> str:
        """Log fragments from the start of `line` while it is too long. Return the remainder."""
        while len(line) > _MAX_LINE_LENGTH + MAX_SECRET_LENGTH:
            offset = find_split_offset(self._ctx, line, _MAX_LINE_LENGTH)
            self._log_line(line[:offset])
            line = line[offset:]
        return line

    def _log_line(self, line: str) -> None:
        if line and not line.isspace():
            self.last_line = line
            self._ctx.log.info(line, stream=self._stream_name)


class CaptureSink(OutputSink):
    """Buffers the stream, and sets `text` when it ends."""

    def __init__(self, ctx: Context, stream_name: str, encoding: str) -> None:
        super().__init__(ctx, stream_name, encoding)
        self.text = ""
        self._buffer = bytearray()

    async def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > _MAX_CAPTURE_SIZE:
            limit = f"{_MAX_CAPTURE_SIZE >> 20} MB"
            raise TaskError(f"{self._stream_name} is too long for a variable: over {limit}")
        if not data:
            self.text = self._decode().removeprefix("\ufeff").rstrip("\r\n")
            self.last_line = self.text.rpartition("\n")[2]

    def _decode(self) -> str:
        try:
            return self._buffer.decode(self._encoding)
        except UnicodeError:
            # The program has already finished. A failure would make a retry repeat its work.
            self._ctx.log.warning(
                f"{self._stream_name} is not {self._encoding} text, so undecodable bytes are "
                "stored as escapes; name its 'encoding'"
            )
            return self._buffer.decode(self._encoding, "backslashreplace")
