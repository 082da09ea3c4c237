import asyncio
import json
import threading

import pytest

from packtrain import Runtime
from support.project_directory import ProjectDirectory
from support.servers import Authority


class TaskProject(ProjectDirectory):
    """Runs packages of one task, named `it`."""

    def build_package(self, kind, settings, *, server=None, variables=None, **common):
        """Return a package of one task. `server` has the settings of its connection."""
        package = {"tasks": {"it": {kind: settings, **common}}, "variables": variables or {}}
        if server:
            package["connections"] = {"server": server}
            package["tasks"]["it"][kind] = {"connection": "server", **settings}
        return json.dumps(package, ensure_ascii=False, default=str)

    async def run_task(self, kind, settings, **options):
        return await self.expect_success(self.build_package(kind, settings, **options))

    async def expect_task_failure(self, kind, settings, **options):
        return await self.expect_failure(self.build_package(kind, settings, **options))

    async def run_with_retry(self, task, **request):
        """Run `task` in a transaction that fails once after it, and assert that it is retried."""
        self.write("steps.py", "def flaky(ctx, seen=[]):\n    seen.append(1)\n    assert seen[1:]")
        tasks = {"it": task, "then": {"after": ["it"], "python": "steps:flaky"}}
        retried = {"transaction": "required", "retries": 1, "retry_wait": 0}
        retried["sequence"] = {"tasks": tasks}
        await self.expect_success(json.dumps({"tasks": {"all": retried}}), **request)
        assert self.started.count("main/all/it") == 2

    async def cancel(self, package, wait_for_trigger):
        """Cancel the run once `await when(run)` returns."""
        async with Runtime() as runtime:
            run = await runtime.start(self.write("main.yaml", package))
            await wait_for_trigger(run)
            run.cancel()
            assert (await run.wait()).status == "cancelled"

    def read_tree(self, name=""):
        """Return the text of every file under the directory `name`, including hidden files."""
        root = self.path / name
        files = (file for file in root.rglob("*") if file.is_file() and file.name != "main.yaml")
        return {file.relative_to(root).as_posix(): file.read_text() for file in files}

    async def wait_until(self, condition):
        """Poll `condition`, for a change outside the run that emits no event."""
        async with asyncio.timeout(20):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.005)


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """Nest the project and a mock home in `tmp_path`, so a faulty guard deletes nothing else."""
    home = tmp_path / "users" / "home"
    home.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    project = tmp_path / "work" / "project"
    project.mkdir(parents=True)
    return TaskProject(project)


@pytest.fixture
def root(project_directory):
    """The server's root directory, which is `remote` in the project."""
    project_directory.write("remote/in/a.csv", "a")
    project_directory.write("remote/in/ž b.csv", "b")
    project_directory.write("remote/in/c.txt", "c")
    project_directory.write("remote/in/sub.csv/d.csv", "d")
    return project_directory / "remote"


@pytest.fixture(autouse=True)
async def _assert_no_leaked_threads():
    before = set(threading.enumerate())
    yield
    # The test servers also use the loop's threads, so only specific tests check those.
    leaked = set(threading.enumerate()) - before
    assert not [thread for thread in leaked if not thread.name.startswith("asyncio")]


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))
