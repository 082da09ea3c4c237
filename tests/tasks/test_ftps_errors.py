"""A TLS error on one FTPS connection does not affect another."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from pyftpdlib.handlers import TLS_FTPHandler

from packtrain.concurrency import run_in_thread
from packtrain_tasks.transfer import FtpServer
from support.servers import ftp_server


async def test_ftps_works_in_a_thread_whose_last_connection_was_interrupted(
    project_directory, authority
):
    project_directory.write("remote/a.csv", "abc")

    def reply_to_size_late(handler, path):
        time.sleep(0.05)  # the client must wait for the reply to see a stale error
        TLS_FTPHandler.ftp_SIZE(handler, path)

    root = project_directory / "remote"
    async with ftp_server(root, "starttls", authority, ftp_SIZE=reply_to_size_late) as settings:
        server = FtpServer(**settings)
        with ThreadPoolExecutor(1) as executor:
            in_shared_thread = partial(run_in_thread, executor=executor)
            async with (
                server.open_client(project_directory.path, in_shared_thread) as interrupted,
                server.open_client(project_directory.path, in_shared_thread) as healthy,
            ):
                interrupted.interrupt()
                with suppress(OSError):
                    await interrupted.delete(PurePosixPath("missing"))
                assert (await healthy.get_status(PurePosixPath("a.csv"))).size == 3
