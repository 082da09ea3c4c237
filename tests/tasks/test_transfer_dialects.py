"""Transfers with servers that lack a command, deny a request, or word a reply differently."""

import json
import os
from functools import partial

import asyncssh
import pytest
from pyftpdlib.handlers import FTPHandler

from support.servers import ftp_server, sftp_server

DOWNLOAD_CSV = {"download": "in/*.csv", "to": "local/"}
CSV_FILES = {"a.csv": "a", "ž b.csv": "b"}


@pytest.fixture(params=[None, "starttls"])
def start_ftp(request, root, authority):
    return partial(ftp_server, root, request.param, authority)


def reject_ftp(command, reply, suffix=""):
    """Return a handler override that sends `reply` to `command` for paths that end in `suffix`."""

    def handle(handler, path):
        if path.endswith(suffix):
            return handler.respond(reply)
        return getattr(FTPHandler, f"ftp_{command}")(handler, path)

    return {f"ftp_{command}": handle}


def reject_sftp(method, error_type=asyncssh.SFTPPermissionDenied, suffix=b""):
    def handle(files, path, *arguments):
        if isinstance(path, bytes) and not path.endswith(suffix):
            return getattr(asyncssh.SFTPServer, method)(files, path, *arguments)
        raise error_type(f"{method} was rejected")

    return {method: handle}


async def deny_scandir(files, path):
    raise asyncssh.SFTPPermissionDenied("scandir was rejected")
    yield


@pytest.mark.parametrize(
    "reply", ["550 Permission denied", "550 Could not get file size.", "550 No such file"]
)
async def test_ftp_unreadable_listed_file_fails_download(project_directory, start_ftp, reply):
    overrides = reject_ftp("SIZE", reply, "b.csv") | reject_ftp("RETR", reply, "b.csv")
    async with start_ftp(**overrides) as server:
        message = await project_directory.expect_task_failure(
            "transfer", DOWNLOAD_CSV | {"missing_ok": True}, server=server
        )
    assert f"cannot download in/ž b.csv: {reply}" in message
    assert project_directory.read_tree("local") == {}


async def test_ftp_missing_ok_does_not_skip_unreadable_path(project_directory, start_ftp):
    overrides = reject_ftp("SIZE", "550 Failed.") | reject_ftp("RETR", "550 Failed.")
    overrides |= reject_ftp("CWD", "550 Failed.", "sub.csv")
    async with start_ftp(**overrides) as server:
        for source in ("in/a.csv", "in/sub.csv/*"):
            task = {"download": source, "to": "local/", "missing_ok": True}
            message = await project_directory.expect_task_failure("transfer", task, server=server)
            assert f"{source}: 550 Failed." in message
        for source in ("in/x.csv", "in/x/*", "x/y/z.csv"):
            await project_directory.run_task("transfer", task | {"download": source}, server=server)


async def test_sftp_broken_link_fails_download(project_directory, root):
    (root / "in/link.csv").symlink_to("nothing")
    async with sftp_server(root) as server:
        message = await project_directory.expect_task_failure(
            "transfer", DOWNLOAD_CSV, server=server
        )
    assert "cannot download in/link.csv" in message


async def test_download_skips_inaccessible_subdirectory(project_directory, root):
    for server_context in (
        ftp_server(root, **reject_ftp("CWD", "550 Permission denied", "sub.csv")),
        sftp_server(root, **reject_sftp("stat", suffix=b"sub.csv")),
    ):
        async with server_context as server:
            task = DOWNLOAD_CSV | {"overwrite": True}
            await project_directory.run_task("transfer", task, server=server)
        assert project_directory.read_tree("local") == CSV_FILES


async def test_ftp_without_size_supports_every_operation(project_directory, start_ftp):
    project_directory.write("c.txt", "new")
    async with start_ftp(**reject_ftp("SIZE", "502 Command not implemented")) as server:
        upload = {"upload": "c.txt", "to": "in/"}
        message = await project_directory.expect_task_failure("transfer", upload, server=server)
        assert "set overwrite" in message
        tasks = {
            "get": {"transfer": {"connection": "ftp", **DOWNLOAD_CSV}},
            "delete": {"after": "get", "transfer": {"connection": "ftp", "delete": "in/*.csv"}},
            "put": {"transfer": {"connection": "ftp", "upload": "c.txt", "to": "out/deep/"}},
            "remove": {"transfer": {"connection": "ftp", "remove_folder": "absent"}},
        }
        package = {"connections": {"ftp": server}, "tasks": tasks}
        await project_directory.expect_success(json.dumps(package))
    assert project_directory.read_tree("local") == CSV_FILES
    assert project_directory.read_tree("remote") == {
        "in/c.txt": "c",
        "in/sub.csv/d.csv": "d",
        "out/deep/c.txt": "new",
    }


@pytest.mark.parametrize(
    "reply", ["550 No data sets found.", "450 No files found", "226 0 matches total"]
)
async def test_ftp_empty_listing_reply_means_no_match(project_directory, root, reply):
    async with ftp_server(root, **reject_ftp("NLST", reply)) as server:
        task = DOWNLOAD_CSV | {"missing_ok": True}
        await project_directory.run_task("transfer", task, server=server)
    assert project_directory.read_tree("local") == {}


@pytest.mark.parametrize("reply", ["550 Permission denied", "425 Cannot open data connection"])
async def test_ftp_failed_listing_is_not_empty_listing(project_directory, root, reply):
    async with ftp_server(root, **reject_ftp("NLST", reply)) as server:
        task = DOWNLOAD_CSV | {"missing_ok": True}
        assert reply in await project_directory.expect_task_failure("transfer", task, server=server)


async def test_ftp_accepts_epsv_and_absolute_names(project_directory, start_ftp):
    def send_listing(handler, path):
        handler.push_dtp_data(b"/in/a.csv\r\n/in/sub.csv/\r\n", cmd="NLST")

    async with start_ftp(ftp_NLST=send_listing, **reject_ftp("PASV", "502 Use EPSV")) as server:
        await project_directory.run_task(
            "transfer", {"download": "in/*", "to": "local/"}, server=server
        )
    assert project_directory.read_tree("local") == {"a.csv": "a"}


async def test_ftp_ascii_upload_sends_crlf(project_directory, start_ftp):
    def receive_unconverted(handler, mode):
        handler.respond("200 OK")
        handler._current_type = "i"

    long_line = b"x" * ((1 << 18) - 1)  # its CRLF spans two reads
    project_directory.write("u.txt", long_line + b"\r\na\nb\r\nc\rd\n\n")
    async with start_ftp(ftp_TYPE=receive_unconverted) as server:
        task = {"upload": "u.txt", "to": "u.txt", "ascii": True}
        await project_directory.run_task("transfer", task, server=server)
    received = (project_directory / "remote/u.txt").read_bytes()
    assert received == long_line + b"\r\na\r\nb\r\nc\rd\r\n\r\n"


@pytest.mark.parametrize("protocol", ["ftp", "sftp"])
async def test_write_only_directory_accepts_upload_with_overwrite(
    project_directory, root, protocol
):
    if protocol == "ftp":
        denials = reject_ftp("SIZE", "550 Access denied") | reject_ftp("NLST", "550 Access denied")
        server_context = ftp_server(root, **denials)
    else:
        server_context = sftp_server(root, scandir=deny_scandir, **reject_sftp("stat"))
    project_directory.write("a.csv", "new")
    task = {"upload": "a.csv", "to": "in/"}
    async with server_context as server:
        message = await project_directory.expect_task_failure("transfer", task, server=server)
        assert "does not report whether in/a.csv exists" in message
        assert project_directory.read("remote/in/a.csv") == "a"
        await project_directory.run_task("transfer", task | {"overwrite": True}, server=server)
    assert project_directory.read("remote/in/a.csv") == "new"


async def test_upload_writes_final_name_only_if_rename_is_unsupported(project_directory, root):
    project_directory.write("out/1.csv", "1")
    project_directory.write("out/2.csv", "2")
    task = {"upload": "out/*", "to": "new/", "overwrite": True}
    async with ftp_server(root, **reject_ftp("RNFR", "550 Permission denied")) as server:
        message = await project_directory.expect_task_failure("transfer", task, server=server)
    assert "Permission denied" in message
    assert project_directory.read_tree("remote/new") == {}
    unsupported = partial(reject_sftp, error_type=asyncssh.SFTPOpUnsupported)
    for directory, server_context in {
        "ftp": ftp_server(root, **reject_ftp("RNFR", "502 Command not implemented")),
        "sftp": sftp_server(root, **unsupported("rename"), **unsupported("posix_rename")),
    }.items():
        async with server_context as server:
            await project_directory.run_task("transfer", task | {"to": directory}, server=server)
        assert project_directory.read_tree(f"remote/{directory}") == {"1.csv": "1", "2.csv": "2"}
        assert any("does not support renaming" in line for line in project_directory.log)


async def test_sftp_failed_close_fails_transfer(project_directory, root):
    def close(files, file):
        file.close()
        raise asyncssh.SFTPFailure("quota exceeded")

    project_directory.write("u.txt", "u")
    async with sftp_server(root, close=close) as server:
        for task in ({"upload": "u.txt", "to": "new/"}, DOWNLOAD_CSV):
            message = await project_directory.expect_task_failure("transfer", task, server=server)
            assert "quota exceeded" in message
    assert project_directory.read_tree("remote/new") == project_directory.read_tree("local") == {}


async def test_sftp_reads_to_end_whatever_size_is_reported(project_directory, root):
    def stat(files, path):
        attributes = asyncssh.SFTPAttrs.from_local(asyncssh.SFTPServer.stat(files, path))
        attributes.size = 0 if path.endswith(b".txt") else None
        return attributes

    async with sftp_server(root, stat=stat) as server:
        await project_directory.run_task("transfer", DOWNLOAD_CSV, server=server)
        message = await project_directory.expect_task_failure(
            "transfer", {"download": "in/c.txt", "to": "local/"}, server=server
        )
    assert "changed while it was downloaded" in message
    assert project_directory.read_tree("local") == CSV_FILES


async def test_sftp_undecodable_name_matters_only_if_it_matches(project_directory, root):
    (root / "in" / os.fsdecode(b"caf\xe9.dat")).write_text("e")
    task = {"download": "in/*.dat", "to": "local/"}
    async with sftp_server(root) as server:
        await project_directory.run_task("transfer", DOWNLOAD_CSV, server=server)
        message = await project_directory.expect_task_failure("transfer", task, server=server)
        await project_directory.run_task("transfer", task, server=server | {"encoding": "latin-1"})
    assert "set the connection's 'encoding'" in message
    assert project_directory.read_tree("local") == CSV_FILES | {"café.dat": "e"}
