"""A task has no lasting effect until the results of its predecessors are stored."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from packtrain import Package, Runtime, Subscriber, Task
from packtrain.events import TaskFinished

TASK_COUNT = 5


class RowCounter(Subscriber):
    """Records the committed rows of `file` at the time when each task's result is stored."""

    durable = True

    file: Path
    row_counts: list[int]

    async def handle(self, event):
        if isinstance(event, TaskFinished):
            with closing(sqlite3.connect(self.file)) as connection:
                self.row_counts.extend(connection.execute("SELECT count(*) FROM t").fetchone())


@pytest.mark.parametrize("autocommit", [False, True])
async def test_sql_task_commits_after_predecessor_result_is_stored(project_directory, autocommit):
    project_directory.run_sql("CREATE TABLE t (n INT)")
    file = project_directory / "dw.db"
    counter = RowCounter(file=file, row_counts=[])
    insert = {"connection": "dw", "query": "INSERT INTO t VALUES (1)", "autocommit": autocommit}
    tasks = {
        f"t{index}": Task(sql=insert, after=[f"t{index - 1}"] if index else [])
        for index in range(TASK_COUNT)
    }
    package = Package(name="chain", connections={"dw": f"sqlite:///{file}"}, tasks=tasks)
    async with Runtime(state=project_directory / "state.db", subscribers=[counter]) as runtime:
        (await runtime.run(package)).raise_for_status()
    assert counter.row_counts == list(range(1, TASK_COUNT + 1))
