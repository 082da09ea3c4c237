"""Files stored by each release remain fully readable."""

import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from packtrain import Runtime

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/project.yaml"))
PASSWORD = "kept for tests"


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def recorded_run(request, project_directory):
    """A run that failed at the second of three items, whose cause is now fixed."""
    shutil.copytree(request.param, project_directory.path, dirs_exist_ok=True)
    for name in ("state.db", "state.db-key"):
        (project_directory / name).chmod(0o600)
    project_directory.run_sql("DELETE FROM shut")
    return project_directory


def assert_finished_once(recorded_run, result):
    result.raise_for_status()
    assert result.variables["total"] == Decimal("3.0")
    assert result.variables["rows"] == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert recorded_run.run_sql("SELECT n FROM seen") == [(1,), (2,), (3,)]


async def test_released_state_file_resumes(recorded_run):
    async with Runtime(state=recorded_run / "state.db", keep_history=None) as runtime:
        [run] = await runtime.runs()
        assert (run.job, run.status) == ("nightly", "failed")
        messages = [
            event.message async for event in runtime.history(run.id) if event.event == "log"
        ]
        assert messages == ["item 1", "item 2"]
        assert list((await runtime.load("catalog:kept")).tasks) == ["prepare", "each"]
        assert_finished_once(recorded_run, await runtime.resume(run.id, recorded_run.path))


async def test_released_checkpoint_file_resumes_without_state_file(recorded_run, runtime):
    parameters = {"day": date(2027, 1, 31), "key": PASSWORD}
    assert_finished_once(recorded_run, await runtime.run(recorded_run.path, parameters=parameters))


def test_released_protected_package_opens(recorded_run, monkeypatch):
    monkeypatch.setenv("PACKTRAIN_PASSWORD", PASSWORD)
    assert "write" in recorded_run.run_cli("graph", "packages/locked.yaml").stdout
