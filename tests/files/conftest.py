import json

import pytest


class FileFlows:
    """Flows that read a file into rows, or write rows to a file."""

    def __init__(self, project_directory):
        self.project_directory = project_directory

    def _build_package(self, steps):
        object_variable = {"type": "object"}
        variables = {"rows": object_variable, "bad": object_variable}
        return json.dumps({"variables": variables, "tasks": {"load": {"flow": steps}}})

    def _build_read_steps(self, content, file, settings):
        if content is not None:
            self.project_directory.write(
                file, content.encode() if isinstance(content, str) else content
            )
        return {
            "source": {"read": {"file": file, **settings}},
            "keep": {"write": {"variable": "rows"}},
        }

    async def read(self, content, file="in.csv", **settings):
        """Write `content` to `file`, read it with `settings`, and return the rows as dicts."""
        result = await self.project_directory.expect_success(
            self._build_package(self._build_read_steps(content, file, settings))
        )
        return [dict(row) for row in result.variables["rows"]]

    async def read_tuples(self, content, file="in.csv", **settings):
        return [tuple(row.values()) for row in await self.read(content, file, **settings)]

    async def expect_read_error(self, content, file="in.csv", **settings):
        return await self.project_directory.expect_failure(
            self._build_package(self._build_read_steps(content, file, settings))
        )

    async def read_with_rejects(self, content, file="in.csv", **settings):
        """Return the valid rows as tuples, and the redirected rows as mappings."""
        steps = self._build_read_steps(content, file, {**settings, "on_error": "redirect"})
        steps["rejects"] = {"input": "source.errors", "write": {"variable": "bad"}}
        result = await self.project_directory.expect_success(self._build_package(steps))
        return [tuple(row.values()) for row in result.variables["rows"]], result.variables["bad"]

    def _build_write_package(self, content, columns, settings):
        steps = self._build_read_steps(content, "source.csv", {"columns": columns or {}})
        return self._build_package(steps | {"keep": {"write": settings}})

    async def write(self, content, file, columns=None, **settings):
        """Write the rows of the CSV text `content` to `file`, and return its bytes."""
        await self.project_directory.expect_success(
            self._build_write_package(content, columns, {"file": file, **settings})
        )
        return (self.project_directory / file).read_bytes()

    async def expect_write_error(self, content, file, columns=None, **settings):
        return await self.project_directory.expect_failure(
            self._build_write_package(content, columns, {"file": file, **settings})
        )


@pytest.fixture
def files(project_directory):
    return FileFlows(project_directory)
