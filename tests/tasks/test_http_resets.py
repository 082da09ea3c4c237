import asyncio
import json
import socket
import struct

import pytest


@pytest.mark.parametrize("is_reset", [True, False])
async def test_download_without_length_fails_only_on_reset(project_directory, is_reset):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nid\n1\n2")
        await writer.drain()
        if is_reset:
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.close()

    project_directory.write("orders.csv", "previous")
    async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        package = json.dumps({"tasks": {"get": {"http": {"url": url, "to": "orders.csv"}}}})
        if is_reset:
            assert "truncated by a connection reset" in await project_directory.expect_failure(
                package
            )
        else:
            await project_directory.expect_success(package)
    assert (project_directory / "orders.csv").read_text() == (
        "previous" if is_reset else "id\n1\n2"
    )
