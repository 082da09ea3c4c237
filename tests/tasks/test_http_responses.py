"""Content codings, partial and pending responses, `Retry-After`, and names in multipart bodies."""

import gzip
import time
import zlib

import pytest
from aiohttp import web

from packtrain import DefinitionError
from support.servers import HOST, raw_server, web_server

CONTENT = b"id\n1\n"


def serve_response(status, headers, body=CONTENT):
    """Return a server that sends `headers` verbatim, and ends `body` by closing."""

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        head = "\r\n".join([f"HTTP/1.1 {status} Status", *headers, "", ""])
        writer.write(head.encode() + body)

    return raw_server(handle)


def build_download(port, **settings):
    return {"url": f"http://{HOST}:{port}", "to": "a.csv", **settings}


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (["Content-Encoding: gzip, GZIP"], gzip.compress(gzip.compress(CONTENT))),
        (
            ["Content-Encoding: deflate", "Content-Encoding: identity,gzip"],
            gzip.compress(zlib.compress(CONTENT)),
        ),
        (["Transfer-Encoding: gzip"], gzip.compress(CONTENT)),
        (["Content-Encoding: UTF-8"], CONTENT),
        (["Content-Security-Policy: " + "a" * 70_000], CONTENT),
        ([f"Set-Cookie: c{index}=1" for index in range(300)], CONTENT),
    ],
    ids=["list", "repeated", "transfer", "charset", "large_header", "many_headers"],
)
async def test_download_decodes_response(project_directory, headers, body):
    async with serve_response(200, headers, body) as port:
        await project_directory.run_task("http", build_download(port))
    assert (project_directory / "a.csv").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status", "headers", "body", "expected"),
    [
        (200, ["Content-Encoding: br, gzip"], CONTENT, "Content-Encoding br"),
        (200, ["Content-Encoding: bzip2"], CONTENT, "Content-Encoding bzip2"),
        (200, ["Content-Encoding: " + "gzip," * 6], CONTENT, "more than 5 times"),
        (
            200,
            ["Content-Encoding: gzip, gzip"],
            gzip.compress(gzip.compress(CONTENT)[:-6]),
            "truncated",
        ),
        (200, ["X-Large: " + "a" * 200_000], CONTENT, "header is over 128 KB"),
        (200, ["X-Many: 1"] * 1100, CONTENT, "more than 1000 headers"),
        (202, [], CONTENT, "not ready"),
        (206, ["Content-Range: bytes 0-4/100"], CONTENT, "only a part"),
    ],
    ids=["br", "bzip2", "layers", "truncated", "large_header", "many_headers", "202", "206"],
)
async def test_unusable_response_does_not_replace_file(
    project_directory, status, headers, body, expected
):
    project_directory.write("a.csv", "old")
    async with serve_response(status, headers, body) as port:
        assert expected in await project_directory.expect_task_failure("http", build_download(port))
    assert project_directory.read_tree() == {"a.csv": "old"}


@pytest.mark.parametrize(
    ("status", "headers", "settings", "expected"),
    [
        (202, [], {"expect": 202}, CONTENT),
        (202, [], {"expect": [200, 202]}, b"old"),
        (206, ["Content-Range: bytes 0-4/5"], {}, CONTENT),
        (206, ["Content-Range: bytes 0-4/100"], {"headers": {"range": "bytes=0-4"}}, CONTENT),
    ],
)
async def test_requested_202_or_206_succeeds(
    project_directory, status, headers, settings, expected
):
    project_directory.write("a.csv", "old")
    async with serve_response(status, headers) as port:
        await project_directory.run_task("http", build_download(port, **settings))
    assert (project_directory / "a.csv").read_bytes() == expected


async def test_head_request_cannot_write_file(project_directory):
    with pytest.raises(DefinitionError, match="HEAD response has no body"):
        await project_directory.run_task("http", {"connection": "c", "method": "HEAD", "to": "a"})


@pytest.mark.parametrize(
    ("status", "headers", "min_delay"),
    [
        (429, {"Retry-After": "1"}, 0.99),
        (202, {"Retry-After": "0.3"}, 0.29),
        (
            503,
            {
                "Date": "Sun, 06 Nov 1994 08:49:37 GMT",
                "Retry-After": "Sun, 06 Nov 1994 08:49:38 GMT",
            },
            0.99,
        ),
        (503, {"Retry-After": "soon"}, 0),
    ],
)
async def test_retry_waits_for_retry_after(project_directory, status, headers, min_delay):
    request_times = []

    async def handle(request):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            return web.Response(status=status, headers=headers)
        return web.Response(text="ready")

    async with web_server(handle) as site:
        await project_directory.run_task("http", build_download(site.port), retries=1)
    assert request_times[1] - request_times[0] >= min_delay
    assert project_directory.read("a.csv") == "ready"


async def test_multipart_names_are_escaped_as_in_browsers(project_directory):
    project_directory.write('out/Übersicht (1) "50%".csv', "a")
    async with web_server() as site:
        task = {"url": site.url, "files": {"données[]": "out/*"}, "form": {'a "b"': 1}}
        await project_directory.run_task("http", task)
    body = site.requests[0].body.decode()
    assert 'name="données[]"; filename="Übersicht (1) %2250%%22.csv"' in body
    assert 'name="a %22b%22"' in body
