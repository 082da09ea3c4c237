"""Encoding of request bodies, and decoding of response bodies."""

import asyncio
import json
import os
import re
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from aiohttp import ClientResponse, Payload
from aiohttp.abc import AbstractStreamWriter

from packtrain import Context, TaskError
from packtrain.model.base.field_types import to_text
from packtrain_tasks.common import paths

CHUNK_BYTES = 1 << 20
ACCEPTED_ENCODINGS = "gzip"
_ZLIB_CODINGS = ("gzip", "x-gzip", "deflate")
# Misconfigured servers send a character set or a MIME transfer encoding as the coding.
_IDENTITY_CODING = re.compile(
    r"|identity|none|(aws-)?chunked|binary|[78]bit|(us-)?ascii|(utf|iso|windows|cp)[-\d]+|.+/.+"
)
_MAX_COMPRESSION_LAYERS = 5
_PART_NAME_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A"})


def to_json(value: Any) -> str:
    """Serialize `value`. Unlike `json.dumps`, write decimals exactly, and dates as ISO 8601."""
    match value:
        case Mapping():
            pairs = (f"{json.dumps(str(key))}:{to_json(item)}" for key, item in value.items())
            return f"{{{','.join(pairs)}}}"
        case list() | tuple():
            return f"[{','.join(map(to_json, value))}]"
        case Decimal() if value.is_finite():
            return str(value)
        case date() | time():
            return json.dumps(value.isoformat())
    try:
        return json.dumps(value, allow_nan=False, default=to_text)
    except ValueError as error:
        raise TaskError(f"cannot write a {type(value).__name__} as JSON: {error}") from None


class FilePayload(Payload):
    """Streams `file` as a request body, allowing `timeout` seconds for each chunk.

    It reads in the run's threads, since aiohttp's payload starts a thread that outlives the run.
    """

    def __init__(self, ctx: Context, file: Path, timeout: float | None) -> None:
        super().__init__(file, filename=file.name)
        self._timeout = timeout
        self._ctx = ctx
        self._file = file
        self._size = file.stat().st_size

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a file is sent as bytes")

    async def write(self, writer: AbstractStreamWriter) -> None:
        assert self._size is not None
        for offset in range(0, self._size, CHUNK_BYTES):
            chunk = await self._ctx.in_thread(self._read_chunk, offset)
            async with asyncio.timeout(self._timeout):  # aiohttp's timeouts cover only reads
                await writer.write(chunk)

    def _read_chunk(self, offset: int) -> bytes:
        with paths.translate_os_errors(f"read {self._file}"), self._file.open("rb") as reader:
            reader.seek(offset)
            chunk = reader.read(CHUNK_BYTES)
            if reader.seek(0, os.SEEK_END) != self._size:
                raise TaskError(f"{self._file} changed while it was sent")
            return chunk


def escape_part_name(name: str) -> str:
    """Escape the field or file `name` of a multipart body as browsers do: only `"`, CR and LF."""
    return name.encode(errors="replace").decode().translate(_PART_NAME_ESCAPES)


async def read_body(response: ClientResponse) -> AsyncGenerator[bytes]:
    """Yield the decompressed body of `response`. aiohttp would accept a truncated gzip stream."""
    async with AsyncExitStack() as stack:
        chunks = await stack.enter_async_context(aclosing(_read_chunks(response)))
        for _ in range(_count_compression_layers(response)):
            chunks = await stack.enter_async_context(aclosing(_decompress_chunks(chunks)))
        async for chunk in chunks:
            yield chunk


def _count_compression_layers(response: ClientResponse) -> int:
    """Return the number of gzip and deflate codings of `response`. Raise for any other coding."""
    layer_count = 0
    for header in ("Content-Encoding", "Transfer-Encoding"):
        codings = ",".join(response.headers.getall(header, ())).lower().split(",")
        for coding in map(str.strip, codings):
            if coding in _ZLIB_CODINGS:
                layer_count += 1
            elif not _IDENTITY_CODING.fullmatch(coding):
                raise TaskError(
                    f"the response has {header} {coding}, and only gzip and deflate are supported"
                )
    if layer_count > _MAX_COMPRESSION_LAYERS:
        raise TaskError(f"the response is compressed more than {_MAX_COMPRESSION_LAYERS} times")
    return layer_count


async def _read_chunks(response: ClientResponse) -> AsyncGenerator[bytes]:
    while chunk := await response.content.read(CHUNK_BYTES):
        yield chunk


async def _decompress_chunks(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    decompressor = None
    async for chunk in chunks:
        remainder = chunk
        while remainder:
            if not decompressor or decompressor.eof:
                decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # a gzip or zlib header
            yield decompressor.decompress(remainder, CHUNK_BYTES)
            remainder = (
                decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            )
    if decompressor:
        yield decompressor.flush()
        if not decompressor.eof:
            raise zlib.error("the stream is truncated")
