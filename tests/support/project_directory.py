"""A scratch project folder, used as a user would use it."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pytest

from packtrain import Runtime

REPOSITORY = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "packtrain"]


def get_corpus_path(relative):
    """A folder of other people's packages and files, which is kept outside the repository."""
    path = REPOSITORY.parent / "shared" / "ssis-corpus" / relative
    if not path.exists():
        pytest.skip("the corpus of public SSIS projects is not beside this checkout")
    return path


class ProjectDirectory:
    def __init__(self, path):
        self.path = path
        self.events = []

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, content):
        file = self.path / name
        assert file.resolve().is_relative_to(self.path.resolve()), f"{name} is outside the folder"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return file

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    async def run(self, package, **request):
        """Run this YAML as `main.yaml`, keeping its events in `self.events`."""
        async with Runtime() as runtime:
            run = await runtime.start(self.write("main.yaml", package), **request)
            self.events = [event async for event in run.events()]
            return await run.wait()

    async def expect_success(self, package, **request):
        result = await self.run(package, **request)
        result.raise_for_status()
        return result

    async def expect_failure(self, package, **request):
        """The message of the run's first cause."""
        result = await self.run(package, **request)
        assert result.status == "failed"
        return result.error.message

    async def validate(self, package, **request):
        async with Runtime() as runtime:
            return await runtime.validate(self.write("main.yaml", package), **request)

    @property
    def log(self):
        return [event.message for event in self.events if event.event == "log"]

    @property
    def started(self):
        return [event.path for event in self.events if event.event == "task_started"]

    def run_sql(self, query, parameters=(), database="dw.db"):
        with closing(sqlite3.connect(self.path / database)) as connection, connection:
            return connection.execute(query, parameters).fetchall()

    def run_cli(self, *arguments, **options):
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.run(command, cwd=self.path, capture_output=True, text=True, **options)
