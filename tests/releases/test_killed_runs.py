"""Runs that a release left in mid-commit resume, and its pending notifications are delivered."""

import os
import sqlite3
import tarfile
from contextlib import closing
from functools import partial
from pathlib import Path

import anyio.to_thread
import duckdb
import pytest

from packtrain import Runtime
from support.servers import smtp_server

ARCHIVES = sorted(Path(__file__).parent.glob("*/killed/*.tar.xz"))
RECORDING_DIRECTORY = "/tmp/packtrain-release"
ORDER_IDS = list(range(1, 20_001))


@pytest.fixture(params=ARCHIVES, ids=lambda path: f"{path.parts[-3]}-{path.name.split('.')[0]}")
def archive_file(request):
    return request.param


@pytest.fixture
def project(archive_file, project_directory, monkeypatch):
    """The recorded project, with its stored absolute paths moved to the test's directory."""
    with tarfile.open(archive_file) as archive:
        archive.extractall(project_directory.path)
    prefixes = (RECORDING_DIRECTORY, str(project_directory.path))
    with closing(sqlite3.connect(project_directory / "state.db")) as state, state:
        state.execute("UPDATE journal SET body = replace(body, ?, ?)", prefixes)
        state.execute("UPDATE versions SET folder = replace(folder, ?, ?)", prefixes)
    monkeypatch.setenv("PACKTRAIN_STATE", "state.db")
    return project_directory


async def test_killed_run_resumes_and_writes_each_row_once(project, archive_file):
    async with Runtime(state=project / "state.db", keep_history=None) as runtime:
        killed_run, failed_run = await runtime.runs()
        assert (killed_run.status, killed_run.version) == ("interrupted", 1)
        assert (failed_run.job, failed_run.status) == ("broken", "failed")
        result = await runtime.resume(killed_run.id)
    result.raise_for_status()
    assert result.variables["commit_count"] == 1
    driver = duckdb if archive_file.name.startswith("duckdb") else sqlite3
    with closing(driver.connect(project / "dw.db")) as database:
        rows = database.execute("SELECT id FROM orders ORDER BY id").fetchall()
        assert [order_id for (order_id,) in rows] == ORDER_IDS
        assert database.execute("SELECT row_count FROM report").fetchall() == [(len(ORDER_IDS),)]
    assert project.read("log.csv").split() == ["id", "0", *map(str, ORDER_IDS)]
    assert list(project.path.glob(".log.csv*")) == []


@pytest.mark.parametrize("archive_file", [path for path in ARCHIVES if "append" in path.name])
async def test_pending_notification_is_delivered(project):
    async with smtp_server() as mailbox:
        environment = os.environ | {"MAIL_URL": f"smtp://127.0.0.1:{mailbox.port}"}
        retry = partial(project.run_cli, "outbox", "--retry", env=environment)
        completed = await anyio.to_thread.run_sync(retry)
    assert completed.returncode == 0, completed.stderr
    [message] = mailbox.messages
    assert message["Subject"] == "sales: broken Fail"
    assert "the extract is missing" in message.get_content()
