"""Offline validation, which opens no connection."""

import pytest

from packtrain import Package, Task, TaskType

TWO_FILES = """
    connections: {{a: "sqlite:///no/a.db", b: "sqlite:///no/b.db"}}
    transaction: required
    tasks:
      one: {{sql: {{connection: a, query: DELETE FROM t}}}}
      two: {{sql: {{connection: b, query: {}}}}}
"""


async def test_offline_validation_reports_second_writer_but_not_reader(project_directory):
    [problem] = await project_directory.validate(TWO_FILES.format("DELETE FROM t"), offline=True)
    assert "a transaction writes to one database" in problem.message
    assert await project_directory.validate(TWO_FILES.format("SELECT 1"), offline=True) == []


@pytest.mark.parametrize("offline", [False, True])
async def test_offline_validation_passes_no_settings_or_session_to_plugin(
    runtime, tmp_path, offline
):
    got = []

    class Probe(TaskType):
        leases: bool

        async def check(self, ctx):
            if self.leases:
                async with ctx.connection("dw") as session:
                    got.append(session)
            else:
                got.append(await ctx.connection_settings("dw"))

        async def run(self, ctx):
            await self.check(ctx)

    tasks = {"lease": Task(Probe(leases=True)), "settings": Task(Probe(leases=False))}
    package = Package("main", connections={"dw": f"sqlite:///{tmp_path}/dw.db"}, tasks=tasks)
    assert await runtime.validate(package, offline=offline) == []
    assert len(got) == (0 if offline else 2)
