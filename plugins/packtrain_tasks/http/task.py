"""The `http` task."""

import json
import re
from collections.abc import Mapping
from contextlib import aclosing, suppress
from decimal import Decimal
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
from pydantic import ByteSize, Field, field_validator, model_validator

from packtrain import Context, TaskError, TaskType
from packtrain.model import Interval, Text
from packtrain_tasks.common import paths
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.common.progress import ProgressReporter
from packtrain_tasks.common.settings import OneOrMore, get_connection_settings, get_exclusive_field
from packtrain_tasks.common.text import MAX_SECRET_LENGTH, Encoding, build_excerpt, decode_text
from packtrain_tasks.http.body import CHUNK_BYTES, FilePayload, escape_part_name, read_body, to_json
from packtrain_tasks.http.client import Request, send_request
from packtrain_tasks.http.connection import Headers, HttpServer
from packtrain_tasks.http.retry_after import record_retry_time, wait_for_retry_time

type FieldValues = Mapping[str, Annotated[tuple[Text, ...], OneOrMore]]
type StatusCode = Annotated[int, Field(ge=100, le=599)]

_SUCCESS_STATUSES = tuple(range(200, 300))


class Http(TaskType):
    """Sends one HTTP request, and stores the response in a variable or a file."""

    short_form = "url"

    url: Text | None = None
    connection: str | None = None
    path: Text | None = None
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] | None = None
    query: FieldValues | None = None
    headers: Headers | None = None
    json_: Any = None
    form: FieldValues | None = None
    files: Mapping[str, PathText] | None = None
    body: Text | None = None
    body_file: PathText | None = None
    expect: Annotated[tuple[StatusCode, ...], OneOrMore] = _SUCCESS_STATUSES
    into: str | None = None
    as_: Literal["text", "json"] = "text"
    encoding: Encoding | None = None
    max_size: ByteSize = ByteSize(16_000_000)
    to: PathText | None = None
    status_into: str | None = None
    timeout: Interval | None = None

    @field_validator("method", mode="before")
    @classmethod
    def _uppercase_method(cls, method: Any) -> Any:
        return method.upper() if isinstance(method, str) else method

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        if url is not None and not url.strip().lower().startswith(("http://", "https://")):
            raise ValueError("expected a URL that starts with http:// or https://")
        return url and HttpServer(url=url).url

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        get_exclusive_field(self, "url", "connection")
        get_exclusive_field(self, "url", "path", required=False)
        get_exclusive_field(self, "into", "to", required=False)
        for fields in ("form", "files"):
            get_exclusive_field(self, "json_", fields, "body", "body_file", required=False)
        if self.to and paths.has_trailing_separator(self.to):
            raise ValueError("'to' must name the file, and not only its directory")
        if self.to and self.method == "HEAD":
            raise ValueError("a HEAD response has no body, so it would empty the file in 'to'")
        return self

    async def check(self, ctx: Context) -> None:
        for name in filter(None, (self.into, self.status_into)):
            ctx.variables.check(name)
        if self.files or self.body_file:
            await ctx.in_thread(self._build_body, ctx)
        if self.to is not None and await ctx.in_thread(ctx.locate(self.to).is_dir):
            raise TaskError(f"{ctx.locate(self.to)} is a directory; 'to' must name the file")
        await self._get_server(ctx)

    async def run(self, ctx: Context) -> None:
        server = await self._get_server(ctx)
        content = await ctx.in_thread(self._build_body, ctx, server.timeout)
        method = self.method or ("GET" if content is None else "POST")
        all_headers = {**server.get_auth_headers(), **server.headers, **(self.headers or {})}
        # Header names are case-insensitive, and the last one wins.
        unique_headers = {name.lower(): (name, value) for name, value in all_headers.items()}
        headers = dict(unique_headers.values())
        request = Request(method, self._build_url(server), headers, content)
        needs_body = bool(self.to or self.into)
        await wait_for_retry_time(ctx)
        async with send_request(
            ctx, server, request, self.expect, needs_body=needs_body
        ) as response:
            failure = await self._describe_failure(ctx, request, response)
            if failure:
                await record_retry_time(ctx, response)
                raise TaskError(f"{request}: {failure}")
            if self.to and self._is_file_status(response.status):
                await _save_body(ctx, response, self.to)
            elif self.into:
                ctx.variables[self.into] = await self._read_value(ctx, response)
        if self.status_into:
            ctx.variables[self.status_into] = response.status

    async def _describe_failure(
        self, ctx: Context, request: Request, response: aiohttp.ClientResponse
    ) -> str | None:
        """Return why `response` fails the task, or None if it does not."""
        status = f"{response.status} {response.reason or ''}".strip()
        if response.status not in self.expect:
            body_excerpt = await _read_error_excerpt(ctx, response, request.headers)
            parts = [status, body_excerpt]
            if "Retry-After" in response.headers:
                parts[0] += f" (Retry-After: {build_excerpt(ctx, response.headers['Retry-After'])})"
            return ": ".join(filter(None, parts))
        if (self.to or self.into) and _is_unrequested_range(request, response):
            return f"{status}: the response is only a part of the content, and no Range was sent"
        if self.to and response.status == 202 and self.expect == _SUCCESS_STATUSES:
            return (
                f"{status}: the content is not ready, so {self.to} was not written; set 'retries' "
                "to request it again, or expect: 202 to save this response"
            )
        return None

    def _is_file_status(self, status: int) -> bool:
        """The body of a 304, a 404, or a 202 that precedes a 200, is not the file."""
        is_pending = status == 202 and 200 in self.expect
        return status in _SUCCESS_STATUSES and not is_pending

    async def _get_server(self, ctx: Context) -> HttpServer:
        if self.connection is None:
            server = HttpServer(url=str(self.url))
        else:
            server = await get_connection_settings(
                ctx, self.connection, HttpServer, "http:// or https://"
            )
        return server.model_copy(update={"timeout": self.timeout or server.timeout})

    def _build_url(self, server: HttpServer) -> str:
        """Append `path` and `query` to the URL of `server`, so that the host cannot change."""
        base = urlsplit(server.url)
        path, _, query = (self.path or "").partition("?")
        path = f"{base.path.rstrip('/')}/{path.lstrip('/')}" if path else base.path
        queries = (base.query, query, urlencode(self.query or {}, doseq=True, quote_via=quote))
        full_query = "&".join(filter(None, queries))
        return base._replace(path=path, query=full_query, fragment="").geturl().replace("#", "%23")

    def _build_body(self, ctx: Context, timeout: float | None = None) -> aiohttp.Payload | None:
        if self.files is not None:
            parts = aiohttp.FormData(quote_fields=False)
            for name, values in (self.form or {}).items():
                parts.add_fields(*((escape_part_name(name), value) for value in values))
            for name, pattern in self.files.items():
                for file in paths.find_files(ctx.locate(pattern)):
                    parts.add_field(
                        escape_part_name(name),
                        FilePayload(ctx, file, timeout),
                        filename=escape_part_name(file.name),
                    )
            return parts()
        if self.form is not None:
            form = urlencode(self.form, doseq=True).encode()
            return aiohttp.BytesPayload(form, content_type="application/x-www-form-urlencoded")
        if self.json_ is not None:
            return aiohttp.BytesPayload(
                to_json(self.json_).encode(), content_type="application/json"
            )
        if self.body_file is not None:
            return FilePayload(ctx, paths.find_single_file(ctx.locate(self.body_file)), timeout)
        if self.body is not None:
            return aiohttp.StringPayload(self.body)
        return None

    async def _read_value(self, ctx: Context, response: aiohttp.ClientResponse) -> Any:
        content = await _read_up_to(response, self.max_size)
        if len(content) > self.max_size:
            raise TaskError(
                f"the response is over {self.max_size.human_readable(decimal=True)}; "
                "raise 'max_size', or save it with 'to'"
            )
        text = decode_text(content, self.encoding or response.charset or "utf-8", "the response")
        if self.as_ == "text":
            return text
        return await ctx.in_thread(_parse_json, ctx, text)


def _is_unrequested_range(request: Request, response: aiohttp.ClientResponse) -> bool:
    """Return True if `response` lacks a part of the content, and `request` has no `Range`."""
    if response.status != 206 or "range" in map(str.lower, request.headers):
        return False
    match = re.fullmatch(r"bytes 0-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
    return not match or int(match[1]) + 1 != int(match[2])


def _parse_json(ctx: Context, text: str) -> Any:
    try:
        return json.loads(text, parse_float=Decimal) if text else None
    except (ValueError, RecursionError) as error:
        raise TaskError(f"the response is not JSON ({error}): {build_excerpt(ctx, text)}") from None


async def _read_up_to(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    """Read the body of `response`, and stop after the chunk that exceeds `max_bytes`."""
    content = bytearray()
    async with aclosing(read_body(response)) as chunks:
        async for chunk in chunks:
            content += chunk
            if len(content) > max_bytes:
                break
    return bytes(content)


async def _read_error_excerpt(
    ctx: Context, response: aiohttp.ClientResponse, headers: Mapping[str, str]
) -> str:
    """Return the start of the body of `response`, with the credentials in `headers` masked."""
    text = ""
    with suppress(Exception):  # the unexpected status is the error to report
        text = (await _read_up_to(response, 2 * MAX_SECRET_LENGTH)).decode(errors="replace")
    for name, value in headers.items():
        if name.lower() == "authorization" and value:  # a server may echo the encoded value
            text = text.replace(value.split()[-1], "***")
    return build_excerpt(ctx, text)


async def _save_body(ctx: Context, response: aiohttp.ClientResponse, target: str) -> None:
    progress = ProgressReporter(ctx)
    buffer = bytearray()
    staged_file = await ctx.stage_file(target)
    with await ctx.in_thread(staged_file.open, "wb") as writer:
        async with aclosing(read_body(response)) as chunks:
            async for chunk in chunks:
                buffer += chunk
                # TLS records are too small to justify one thread call each.
                if len(buffer) >= CHUNK_BYTES:
                    progress.add(bytes=await ctx.in_thread(writer.write, buffer))
                    buffer.clear()
        progress.add(bytes=await ctx.in_thread(writer.write, buffer))
    progress.report()
