"""Fixtures that run a flow from the YAML of its steps."""

import time
from textwrap import dedent, indent

import pytest


class FlowTester:
    """Runs steps as the one flow of a package, which has the variables `out`, `other` and `n`."""

    def __init__(self, project_directory):
        self.project_directory = project_directory
        self.url = "sqlite:///dw.db"
        self.variables = {}

    def build_package(self, steps, variables=""):
        return (
            f'connections: {{dw: "{self.url}"}}\n'
            "variables:\n  out: {type: object}\n  other: {type: object}\n  n: 0\n"
            f"{indent(dedent(variables), '  ')}\n"
            f"tasks:\n  copy:\n    flow:\n{indent(dedent(steps), '      ')}"
        )

    async def run(self, steps, variables=""):
        """Run `steps` successfully, and return the rows of the variable `out` as tuples."""
        self.variables = (
            await self.project_directory.expect_success(self.build_package(steps, variables))
        ).variables
        return self.get_rows("out")

    async def expect_failure(self, steps, variables=""):
        return await self.project_directory.expect_failure(self.build_package(steps, variables))

    async def validate(self, steps, variables="", **request):
        problems = await self.project_directory.validate(
            self.build_package(steps, variables), **request
        )
        return [problem.message for problem in problems]

    def get_rows(self, variable):
        return [tuple(row.values()) for row in self.variables[variable] or ()]

    @property
    def counts(self):
        return [
            event.counts for event in self.project_directory.events if event.event == "progress"
        ][-1]


@pytest.fixture
def flow(project_directory):
    return FlowTester(project_directory)


@pytest.fixture
def db(flow, database):
    """Each kind of database, as the flow's connection `dw`."""
    flow.url = database.url
    return database


@pytest.fixture
def tokyo_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()
