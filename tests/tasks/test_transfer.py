import asyncio
import hmac
import json
import random
from base64 import b64encode
from functools import partial

import asyncssh
import pytest

from packtrain import DefinitionError
from support import servers
from support.project_directory import ProjectDirectory
from support.servers import HOST, PASSWORD, ftp_server, new_key, sftp_server


@pytest.fixture(params=["ftp", "ftps", "sftp"])
def start_server(request, root, authority):
    tls = "starttls" if request.param == "ftps" else None
    ftp = partial(ftp_server, root, tls, authority)
    return partial(sftp_server, root) if request.param == "sftp" else ftp


@pytest.fixture
async def server(start_server):
    async with start_server() as settings:
        yield settings


async def test_download_copies_matching_files(project_directory, server):
    task = {"download": "in/*.csv", "to": "local", "into": "got"}
    result = await project_directory.run_task(
        "transfer", task, server=server, variables={"got": {"type": "object"}}
    )
    assert result.variables["got"] == ["in/a.csv", "in/ž b.csv"]
    server_with_path = server | {"url": f"{server['url']}/in"}
    await project_directory.run_task(
        "transfer", {"download": "c.txt", "to": "local/z.txt"}, server=server_with_path
    )
    assert project_directory.read_tree("local") == {"a.csv": "a", "ž b.csv": "b", "z.txt": "c"}


async def test_upload_and_download_preserve_bytes(project_directory, server):
    content = random.Random(1).randbytes(3_000_001)
    project_directory.write("out/big.bin", content)
    project_directory.write("out/empty.bin", b"")
    await project_directory.run_task(
        "transfer", {"upload": "out/*.bin", "to": "/new/deep"}, server=server
    )
    await project_directory.run_task(
        "transfer", {"download": "/new/deep/*", "to": "back/"}, server=server
    )
    for copy in ("remote/new/deep", "back"):
        contents = {file.name: file.read_bytes() for file in (project_directory / copy).iterdir()}
        assert contents == {"big.bin": content, "empty.bin": b""}


async def test_existing_target_requires_overwrite(project_directory, server):
    project_directory.write("a.csv", "local")
    for task in ({"download": "in/a.csv", "to": "."}, {"upload": "a.csv", "to": "in"}):
        assert "set overwrite" in await project_directory.expect_task_failure(
            "transfer", task, server=server
        )
    assert (project_directory.read("a.csv"), project_directory.read("remote/in/a.csv")) == (
        "local",
        "a",
    )
    await project_directory.run_task("transfer", task | {"overwrite": True}, server=server)
    assert project_directory.read("remote/in/a.csv") == "local"


async def test_delete_and_directory_operations_change_server(project_directory, server):
    await project_directory.run_task("transfer", {"delete": "in/*.csv"}, server=server)
    await project_directory.run_task("transfer", {"make_folder": "x/y"}, server=server)
    assert "must be empty" in await project_directory.expect_task_failure(
        "transfer", {"remove_folder": "x"}, server=server
    )
    await project_directory.run_task("transfer", {"remove_folder": "x/y"}, server=server)
    assert project_directory.read_tree("remote") == {"in/c.txt": "c", "in/sub.csv/d.csv": "d"}
    assert not list((project_directory / "remote/x").iterdir())


async def test_delete_leaves_files_that_arrived_after_the_download(project_directory, server):
    tasks = {
        "get": {"transfer": {"connection": "server", "download": "in/*.csv", "to": "local"}},
        "arrive": {"after": "get", "process": ["touch", "remote/in/late.csv"]},
        "delete": {"after": "arrive", "transfer": {"connection": "server", "delete": "in/*.csv"}},
    }
    await project_directory.expect_success(
        json.dumps({"connections": {"server": server}, "tasks": tasks})
    )
    assert project_directory.read_tree("remote") == {
        "in/c.txt": "c",
        "in/late.csv": "",
        "in/sub.csv/d.csv": "d",
    }


async def test_no_match_is_error_unless_missing_ok(project_directory, server):
    for task, message in [
        ({"download": "in/*.xml", "to": "local/"}, "matches in/*.xml; if an earlier task"),
        ({"delete": "ni/a.csv"}, "has no directory ni"),
        ({"upload": "*.xml", "to": "in/"}, "nothing matches"),
    ]:
        assert message in await project_directory.expect_task_failure(
            "transfer", task, server=server
        )
        assert not project_directory.started
    await project_directory.run_task(
        "transfer", {"delete": "in/*.xml", "missing_ok": True}, server=server
    )


async def test_retry_succeeds_after_completed_transfer(project_directory, server):
    project_directory.write("new.csv", "new")
    for task in (
        {"upload": "new.csv", "to": "in/"},
        {"download": "in/*.txt", "to": "local/"},
        {"delete": "in/*.txt"},
    ):
        await project_directory.run_with_retry(
            {"transfer": {"connection": "remote", **task}}, connections={"remote": server}
        )
    assert (project_directory.read("remote/in/new.csv"), project_directory.read_tree("local")) == (
        "new",
        {"c.txt": "c"},
    )


async def test_wrong_password_fails_login(project_directory, server):
    wrong_login = server | {"password": "not-the-one"}
    assert "cannot log in as 'etl'" in await project_directory.expect_task_failure(
        "transfer", {"delete": "a"}, server=wrong_login
    )


@pytest.mark.parametrize(("source", "to"), [("remote", "local"), ("local", "remote")])
async def test_cancel_stops_transfer_and_leaves_no_file(project_directory, server, source, to):
    with project_directory.write(f"{source}/big", "").open("wb") as big:
        big.truncate(20 << 30)
    (target := project_directory / to / "new").mkdir(parents=True)
    task = (
        {"download": "big", "to": "local/new/"}
        if to == "local"
        else {"upload": "local/big", "to": "new/"}
    )

    async def wait_for_first_bytes(run):
        await project_directory.wait_until(
            lambda: any(file.stat().st_size for file in target.iterdir())
        )
        assert not (target / "big").exists()

    await project_directory.cancel(
        project_directory.build_package("transfer", task, server=server), wait_for_first_bytes
    )
    assert not list(target.iterdir())


@pytest.mark.parametrize("scheme", ["ftp", "sftp"])
async def test_unresponsive_server_can_be_cancelled_and_times_out(project_directory, scheme):
    reached = asyncio.Event()

    async def handle(reader, writer):
        reached.set()
        await reader.read()

    async with servers.raw_server(handle) as port:
        server = {"url": f"{scheme}://etl@{HOST}:{port}", "password": PASSWORD}
        package = project_directory.build_package("transfer", {"delete": "a"}, server=server)
        await project_directory.cancel(package, lambda _: reached.wait())
        message = await project_directory.expect_task_failure(
            "transfer", {"delete": "a"}, server=server | {"timeout": 0.1}
        )
    assert "no answer came" in message


@pytest.mark.parametrize("name", ["x/../../escaped.csv", "x\\..\\escaped.csv"])
async def test_listed_name_cannot_escape_directory(project_directory, root, name):
    def send_listing(handler, path):
        handler.push_dtp_data(f"{name}\r\n".encode(), cmd="NLST")

    async def scandir(files, path):
        yield asyncssh.SFTPName(name.encode())

    for server_context in (
        ftp_server(root, ftp_NLST=send_listing),
        sftp_server(root, scandir=scandir),
    ):
        async with server_context as server:
            task = {"download": "in/*.csv", "to": "local/"}
            assert "not a file's name" in await project_directory.expect_task_failure(
                "transfer", task, server=server
            )
    assert not (project_directory / "local").exists()


async def test_truncated_download_fails_and_publishes_no_file(project_directory, root):
    def reply_to_size(handler, path):
        handler.respond("213 1" if path.endswith("a.csv") else "213 99")

    async with ftp_server(root, ftp_SIZE=reply_to_size) as server:
        (root / "in/sub.csv").rename(root / "sub")
        task = {"download": "in/*.csv", "to": "local/"}
        assert "b.csv was truncated" in await project_directory.expect_task_failure(
            "transfer", task, server=server
        )
    assert project_directory.read_tree("local") == {}


async def test_rejected_write_fails_upload(project_directory, root):
    def write(files, file, offset, data):
        if offset == 32768:
            raise asyncssh.SFTPFailure("disk full")
        return asyncssh.SFTPServer.write(files, file, offset, data)

    project_directory.write("big", bytes(200_000))
    async with sftp_server(root, write=write) as server:
        task = {"upload": "big", "to": "new/"}
        assert "disk full" in await project_directory.expect_task_failure(
            "transfer", task, server=server
        )
    assert project_directory.read_tree("remote/new") == {}


async def test_sftp_handles_short_reads_and_missing_posix_rename(project_directory, root):
    def read(files, file, offset, size):
        return asyncssh.SFTPServer.read(files, file, offset, min(size, 10_000))

    def posix_rename(files, old, new):
        raise asyncssh.SFTPOpUnsupported("no")

    project_directory.write("a.csv", content := random.Random(1).randbytes(100_000))
    async with sftp_server(root, read=read, posix_rename=posix_rename) as server:
        await project_directory.run_task(
            "transfer", {"upload": "a.csv", "to": "in", "overwrite": True}, server=server
        )
        await project_directory.run_task(
            "transfer", {"download": "in/a.csv", "to": "back"}, server=server
        )
    assert (project_directory / "back").read_bytes() == content
    assert not list(root.glob("in/.*"))


async def test_ftps_is_verified_and_never_falls_back(project_directory, root, authority):
    task = {"download": "in/a.csv", "to": "local/"}
    async with ftp_server(root) as server:
        server["url"] = server["url"].replace("ftp:", "ftps:")
        assert "does not offer TLS" in await project_directory.expect_task_failure(
            "transfer", task, server=server
        )
    async with ftp_server(root, "implicit", authority) as server:
        untrusting = server | {"ca_file": None}
        assert "cannot be trusted" in await project_directory.expect_task_failure(
            "transfer", task, server=untrusting
        )
        await project_directory.run_task("transfer", task, server=server)


async def test_host_key_is_verified(project_directory, root):
    task, keys = {"make_folder": "in"}, [new_key(), new_key("ecdsa-sha2-nistp256")]
    async with sftp_server(root, keys) as server:
        other = server | {"host_key": new_key().get_fingerprint()}
        assert "may be another machine" in await project_directory.expect_task_failure(
            "transfer", task, server=other
        )
        second = keys[1].export_public_key().decode()
        await project_directory.run_task("transfer", task, server=server | {"host_key": second})

        fingerprint = server.pop("host_key")
        message = await project_directory.expect_task_failure("transfer", task, server=server)
        assert f'host_key: "{fingerprint}"' in message
        line = message.partition("known_hosts: ")[2]
        known_hosts = ProjectDirectory(project_directory.path.home()).write(
            ".ssh/known_hosts", f"@cert-authority * x y\n{line}"
        )
        await project_directory.run_task("transfer", task, server=server)

        name, key = line.split(" ", 1)
        salt = bytes(range(20))
        digest = hmac.digest(salt, name.encode(), "sha1")
        known_hosts.write_text(f"|1|{b64encode(salt).decode()}|{b64encode(digest).decode()} {key}")
        await project_directory.run_task("transfer", task, server=server)
        known_hosts.write_text(f"{line}\n@revoked * {key}")
        assert "revoked" in await project_directory.expect_task_failure(
            "transfer", task, server=server
        )


@pytest.mark.parametrize("passphrase", [None, "open sesame"])
async def test_sftp_login_with_pem_key(project_directory, root, passphrase):
    key, task = new_key("ecdsa-sha2-nistp256"), {"make_folder": "new"}
    project_directory.write(
        "id", key.export_private_key("pkcs1-pem", passphrase, cipher_name="aes128-cbc")
    )
    async with sftp_server(root, client_key=key) as server:
        server |= {"key_file": "id", "password": passphrase}
        await project_directory.run_task("transfer", task, server=server)
        invalid_server = server | (
            {"password": "wrong one"} if passphrase else {"key_file": "main.yaml"}
        )
        assert "cannot read the key_file" in await project_directory.expect_task_failure(
            "transfer", task, server=invalid_server
        )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"download": "a"}, "missing key 'to'"),
        ({"delete": "a\r\nDELE b"}, "line break"),
        ({"remove_folder": "a*"}, "no wildcards"),
    ],
)
async def test_invalid_settings_raise_definition_error(project_directory, task, message):
    with pytest.raises(DefinitionError, match=message):
        await project_directory.run_task("transfer", {"connection": "c", **task})


async def test_non_file_server_connection_is_rejected(project_directory):
    async with servers.web_server() as site:
        message = await project_directory.expect_task_failure(
            "transfer", {"delete": "a"}, server={"url": site.url}
        )
    assert "must start with ftp://, ftps:// or sftp://" in message


@pytest.mark.parametrize("kind", ["ssh-ed25519", "ssh-rsa"])
async def test_sftp_accepts_keys_in_openssh_format(project_directory, root, kind):
    project_directory.write("id", (key := new_key(kind)).export_private_key())
    async with sftp_server(root, [new_key("ecdsa-sha2-nistp256"), key], key) as server:
        server |= {"key_file": "id", "password": None, "host_key": key.export_public_key().decode()}
        await project_directory.run_task("transfer", {"make_folder": "new"}, server=server)
    assert (root / "new").is_dir()


async def test_delete_can_iterate_over_downloaded_files(project_directory, root):
    async with ftp_server(root) as server:
        await project_directory.expect_success(
            """
            variables: {fetched: {type: object}}
            tasks:
              fetch: {transfer: {connection: remote, download: "*.csv", to: local/, into: fetched}}
              remove:
                after: [fetch]
                foreach:
                  rows: {expr: "@fetched"}
                  as: path
                  tasks: {one: {transfer: {connection: remote, delete: {expr: "@path"}}}}
            """,
            connections={"remote": server | {"url": f"{server['url']}/in"}},
        )
    assert project_directory.read_tree("local") == {"a.csv": "a", "ž b.csv": "b"}
    assert project_directory.read_tree("remote/in") == {"c.txt": "c", "sub.csv/d.csv": "d"}


async def test_sftp_timeout_limits_each_reply_and_not_the_transfer(project_directory, root):
    async def read_slowly(files, file, offset, size):
        await asyncio.sleep(0.2)
        return asyncssh.SFTPServer.read(files, file, offset, size)

    async def read_never(files, file, offset, size):
        await unblocked.wait()
        return b""

    unblocked = asyncio.Event()
    (root / "big").write_bytes(bytes(16 * 32768))
    task = {"download": "big", "to": "copy", "overwrite": True}
    async with sftp_server(root, read=read_slowly) as server:
        await project_directory.run_task("transfer", task, server=server | {"timeout": 2})
    assert (project_directory / "copy").stat().st_size == 16 * 32768
    async with sftp_server(root, read=read_never) as server:
        message = await project_directory.expect_task_failure(
            "transfer", task, server=server | {"timeout": 2}
        )
        unblocked.set()
    assert "cannot download big" in message
    assert "timeout" in message


async def test_sftp_login_with_encrypted_openssh_key(project_directory, root):
    key = new_key()
    exported_key = key.export_private_key(
        "openssh", "open sesame", ignore_few_rounds=True, rounds=1
    )
    project_directory.write("id", exported_key)
    async with sftp_server(root, client_key=key) as server:
        server |= {"key_file": "id", "password": "open sesame"}
        await project_directory.run_task("transfer", {"make_folder": "new"}, server=server)
    assert (root / "new").is_dir()


async def test_sftp_does_not_send_passphrase_as_password(project_directory, root):
    project_directory.write("id", new_key().export_private_key("pkcs8-pem", PASSWORD))
    async with sftp_server(root) as server:
        message = await project_directory.expect_task_failure(
            "transfer", {"make_folder": "new"}, server=server | {"key_file": "id"}
        )
    assert "cannot log in as 'etl'" in message


async def test_sftp_ignores_ssh_config_and_default_keys(project_directory, root):
    key = new_key()
    home = ProjectDirectory(project_directory.path.home())
    home.write(".ssh/config", "Port not-a-number\n")
    home.write(".ssh/id_ed25519", key.export_private_key())
    task = {"make_folder": "new"}
    async with sftp_server(root, client_key=key) as server:
        await project_directory.run_task("transfer", task, server=server)
        message = await project_directory.expect_task_failure(
            "transfer", task, server=server | {"password": "incorrect"}
        )
    assert "cannot log in as 'etl'" in message
