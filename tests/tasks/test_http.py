import asyncio
import gzip
import json
import threading
from base64 import b64encode
from decimal import Decimal
from email import message_from_bytes, policy
from urllib.parse import parse_qs, urlsplit

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import DefinitionError
from support.servers import HOST, PASSWORD, closed_port, raw_server, silent_server, web_server

VARIABLES = {"got": {"type": "object"}, "status": 0}


def make_response_handler(**response):
    async def handle(request):
        return web.Response(**response)

    return handle


def make_redirect_handler(status, location):
    async def handle(request):
        if request.path == "/end":
            return web.Response(text="arrived")
        return web.Response(status=status, headers={"Location": location})

    return handle


@pytest.fixture
async def site():
    async with web_server() as server:
        yield server


async def test_connection_supplies_base_url_headers_and_credentials(project_directory, site):
    server = {
        "url": f"http://etl@{HOST}:{site.port}/v1/?key=k",
        "password": PASSWORD,
        "headers": {"X-Team": "data", "X-Mode": "old"},
    }
    task = {"path": "/orders?a=1", "query": {"id": [1, 2], "q": "a b&c"}, "headers": {"x-mode": 7}}
    await project_directory.run_task("http", task, server=server)
    [request] = site.requests
    assert (request.method, request.target) == ("GET", "/v1/orders?key=k&a=1&id=1&id=2&q=a%20b%26c")
    assert (request.headers["X-Team"], request.headers.getall("X-Mode")) == ("data", ["7"])
    assert (
        request.headers["Authorization"]
        == f"Basic {b64encode(f'etl:{PASSWORD}'.encode()).decode()}"
    )


async def test_url_escapes_are_sent_unchanged(project_directory, site):
    await project_directory.run_task("http", f"{site.url}/a%2Fb/ž x?sig=a%2Fb%3D%7e#top")
    assert site.requests[0].target == "/a%2Fb/%C5%BE%20x?sig=a%2Fb%3D%7e"


async def test_path_cannot_change_host(project_directory, site):
    async with web_server() as other:
        await project_directory.run_task("http", {"path": other.url}, server={"url": site.url})
    assert (len(site.requests), other.requests) == (1, [])


@settings(max_examples=20)
@given(st.text(st.characters(codec="utf-8"), min_size=1))
async def test_query_and_form_values_are_escaped(project_directory, text):
    async with web_server() as site:
        value = {"expr": "@text"}
        task = {"url": site.url, "query": {"q": value}, "form": {"f": value}}
        package = json.loads(project_directory.build_package("http", task)) | {
            "parameters": {"text": ""}
        }
        await project_directory.expect_success(json.dumps(package), parameters={"text": text})
    [request] = site.requests
    assert parse_qs(urlsplit(request.target).query) == {"q": [text]}
    assert parse_qs(request.body.decode()) == {"f": [text]}


async def test_json_round_trips_exact_numbers(project_directory):
    async with web_server(
        make_response_handler(body=b'\xef\xbb\xbf{"total": 0.10, "rows": [1]}')
    ) as site:
        result = await project_directory.expect_success(f"""
            variables:
              got: {{type: object}}
              day: {{type: date, value: 2027-01-02}}
              sum: {{type: decimal, value: "12345678901234567.89"}}
            tasks:
              it:
                http:
                  url: {site.url}
                  json: {{day: {{expr: "@day"}}, sum: {{expr: "@sum"}}, more: [null, true, "007"]}}
                  into: got
                  as: json
        """)
    [request] = site.requests
    assert (request.method, request.headers["Content-Type"]) == ("POST", "application/json")
    sent = {
        "day": "2027-01-02",
        "sum": Decimal("12345678901234567.89"),
        "more": [None, True, "007"],
    }
    assert json.loads(request.body, parse_float=Decimal) == sent
    assert result.variables["got"] == {"total": Decimal("0.10"), "rows": [1]}


async def test_uploads_leave_no_thread(project_directory, site):
    content = bytes(range(256)) * 10_000
    project_directory.write("a.csv", content)
    url, threads = f"http://localhost:{site.port}", set(threading.enumerate())
    await project_directory.run_task("http", {"url": url, "method": "put", "body_file": "a.csv"})
    await project_directory.run_task(
        "http", {"url": url, "files": {"data": "a.csv"}, "form": {"day": 1}}
    )
    assert set(threading.enumerate()) <= threads
    raw, form = site.requests
    assert (raw.method, raw.headers["Content-Length"], raw.body) == ("PUT", "2560000", content)
    head = f"Content-Type: {form.headers['Content-Type']}\r\n\r\n".encode()
    day, data = message_from_bytes(head + form.body, policy=policy.HTTP).iter_parts()
    assert (day.get_content(), data.get_filename()) == ("1", "a.csv")
    assert content in form.body


@pytest.mark.parametrize(
    "response",
    [
        {"body": "é".encode("latin-1"), "content_type": "text/plain", "charset": "latin-1"},
        {
            "body": gzip.compress(b"\xc3") + gzip.compress(b"\xa9"),
            "headers": {"Content-Encoding": "gzip"},
        },
    ],
)
async def test_response_text_is_decoded_for_expected_status(project_directory, response):
    async with web_server(make_response_handler(status=404, **response)) as site:
        task = {"url": site.url, "expect": [200, 404], "into": "got", "status_into": "status"}
        result = await project_directory.run_task("http", task, variables=VARIABLES)
    assert result.variables == {"got": "é", "status": 404}


@pytest.mark.parametrize(
    ("response", "task", "message"),
    [
        ({"text": "x" * 2000}, {"max_size": "1kB"}, "raise 'max_size'"),
        (
            {"body": gzip.compress(bytes(20 << 20)), "headers": {"Content-Encoding": "gzip"}},
            {},
            "max_size",
        ),
        ({"text": "<html>"}, {"as": "json"}, "not JSON"),
        ({"body": b"\xff"}, {}, "name its 'encoding'"),
    ],
)
async def test_into_rejects_oversized_or_undecodable_response(
    project_directory, response, task, message
):
    async with web_server(make_response_handler(**response)) as site:
        task = {"url": site.url, "into": "got", **task}
        assert message in await project_directory.expect_task_failure(
            "http", task, variables=VARIABLES
        )


async def test_status_error_includes_body_excerpt_without_secrets(project_directory):
    async def handle(request):
        text = f"no such\nday {request.headers['Authorization']} {'x' * 9000}"
        return web.Response(status=503, text=text)

    project_directory.write("out.csv", "old")
    async with web_server(handle) as site:
        task = {"url": f"http://u:hunter2@{HOST}:{site.port}/a?key=k3y", "to": "out.csv"}
        message = await project_directory.expect_task_failure("http", task)
    assert message.startswith(f"GET {site.url}/a: 503 Service Unavailable: no such day Basic *** x")
    assert len(message) < 700
    assert project_directory.read_tree() == {"out.csv": "old"}


async def test_download_writes_body_to_file(project_directory):
    content = bytes(range(256)) * 20_000
    async with web_server(make_response_handler(body=content)) as site:
        await project_directory.run_task("http", {"url": site.url, "to": "in/a.bin"})
    assert (project_directory / "in/a.bin").read_bytes() == content


@pytest.mark.parametrize(
    "response_tail",
    [
        b"Content-Length: 10\r\n\r\nhalf",
        b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
        b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"whole")[:-6],
    ],
)
async def test_truncated_download_fails(project_directory, response_tail):
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n" + response_tail)

    async with raw_server(handle) as port:
        message = await project_directory.expect_task_failure(
            "http", {"url": f"http://{HOST}:{port}", "to": "a.csv"}
        )
    assert "response was truncated" in message or "stream is truncated" in message
    assert project_directory.read_tree() == {}


async def test_cancelled_download_leaves_no_file(project_directory):
    has_started = asyncio.Event()

    async def handle(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nsome")
        has_started.set()
        await reader.read()

    async with raw_server(handle) as port:
        package = project_directory.build_package(
            "http", {"url": f"http://{HOST}:{port}", "to": "a.csv"}
        )
        await project_directory.cancel(package, lambda _: has_started.wait())
    assert project_directory.read_tree() == {}


@pytest.mark.parametrize(
    ("server", "message"), [(closed_port, "connection refused"), (silent_server, "the timeout")]
)
async def test_unreachable_server_is_reported(project_directory, server, message):
    async with server() as port:
        task = {"url": f"http://{HOST}:{port}", "timeout": 0.1}
        assert message in await project_directory.expect_task_failure("http", task)


async def test_certificates_are_verified(project_directory, authority):
    async with web_server(authority=authority) as site:
        assert "cannot be trusted" in await project_directory.expect_task_failure("http", site.url)
        assert "cannot be trusted" in await project_directory.expect_task_failure(
            "http", {}, server={"url": site.url}
        )
        assert not project_directory.started
        for trust in ({"ca_file": authority.ca_file}, {"allow_invalid_certificate": True}):
            await project_directory.run_task("http", {}, server={"url": site.url, **trust})
    assert len(site.requests) == 2


async def test_credentials_follow_only_same_origin_redirect(project_directory, site):
    login = {"auth": "bearer", "password": "t0ken", "headers": {"X-Key": "k"}}
    for location in ("/end", f"{site.url}/end"):
        async with web_server(make_redirect_handler(302, location)) as first:
            await project_directory.run_task("http", {}, server={"url": first.url, **login})
        last = (site.requests or first.requests)[-1]
        expected = ("Bearer t0ken", "k") if location == "/end" else (None, None)
        assert last.target == "/end"
        assert (last.headers.get("Authorization"), last.headers.get("X-Key")) == expected


@pytest.mark.parametrize(
    ("status", "expected_request"), [(303, ("GET", b"")), (307, ("POST", b"rows"))]
)
async def test_post_follows_303_and_307_redirects(project_directory, status, expected_request):
    project_directory.write("a.csv", "rows")
    async with web_server(make_redirect_handler(status, "/end")) as site:
        await project_directory.run_task("http", {"url": site.url, "body_file": "a.csv"})
    assert [(request.method, request.body) for request in site.requests] == [
        ("POST", b"rows"),
        expected_request,
    ]


async def test_unsafe_redirects_are_rejected(project_directory, site, authority):
    for status, location, task, tls, message in [
        (301, "/end", {"body": "rows"}, None, "not following the 301"),
        (307, site.url, {"body": "rows"}, None, "not following the 307"),
        (302, site.url, {}, authority, "not https"),
        (302, "/again", {}, None, "more than 10 redirects"),
    ]:
        async with web_server(make_redirect_handler(status, location), tls) as first:
            server = {"url": first.url, "ca_file": authority.ca_file}
            assert message in await project_directory.expect_task_failure(
                "http", task, server=server
            )
    assert not site.requests


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"url": "example.com"}, "starts with http"),
        ({"url": "http://"}, "expected scheme://"),
        ({"connection": "c", "headers": {"A": "b\r\nC: d"}}, "line break"),
        ({"connection": "c", "json": 1, "body": "x"}, "'json' and 'body'"),
        ({"connection": "c", "to": "in/"}, "must name the file"),
        ({}, "expected one of url, connection"),
    ],
)
async def test_invalid_settings_raise_definition_error(project_directory, task, message):
    with pytest.raises(DefinitionError, match=message):
        await project_directory.run_task("http", task)


async def test_validation_detects_missing_files_and_variables_without_request(
    project_directory, site
):
    for task, message in [({"body_file": "a.csv"}, "does not exist"), ({"into": "x"}, "'x'")]:
        assert message in await project_directory.expect_task_failure(
            "http", task, server={"url": site.url}
        )
        assert not project_directory.started
    assert not site.requests


async def test_expected_error_status_does_not_replace_file(project_directory):
    project_directory.write("a.csv", "old")
    async with web_server(make_response_handler(status=404, text="none today")) as site:
        await project_directory.run_task(
            "http", {"url": site.url, "to": "a.csv", "expect": [200, 404]}
        )
    assert project_directory.read_tree() == {"a.csv": "old"}


async def test_upload_times_out_if_server_does_not_read(project_directory):
    with project_directory.write("big", "").open("wb") as big:
        big.truncate(1 << 30)
    async with raw_server(lambda reader, writer: asyncio.Event().wait()) as port:
        task = {"url": f"http://{HOST}:{port}", "body_file": "big", "timeout": 0.1}
        assert "the timeout" in await project_directory.expect_task_failure("http", task)


async def test_proxy_receives_request(project_directory, site):
    async with closed_port() as port:
        await project_directory.run_task(
            "http", {}, server={"url": f"http://{HOST}:{port}/a", "proxy": site.url}
        )
    assert [request.headers["Host"] for request in site.requests] == [f"{HOST}:{port}"]
