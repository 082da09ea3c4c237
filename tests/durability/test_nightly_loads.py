"""Nightly load failures that involve several components."""

import asyncio

from packtrain import Runtime, Scheduler


async def test_simultaneous_jobs_start_despite_hanging_and_broken_jobs(
    project_directory,
):
    jobs = {name: {"package": name, "schedules": {"every": "1s"}} for name in ("a", "b", "c")}
    project_directory.write("project.yaml", str({"jobs": jobs}))
    project_directory.write("packages/a.yaml", "tasks: {t: {wait: 1h}}")
    project_directory.write("packages/b.yaml", "taks: {}")
    project_directory.write("packages/c.yaml", "tasks: {t: {wait: 0}}")
    ended, both_ended = set(), asyncio.Event()

    async def record_call(event):
        if event.event == "run_finished":
            ended.add(event.path)
        if len(ended) == 2:
            both_ended.set()

    async with (
        Runtime(state=project_directory / "state.db", subscribers=[record_call]) as runtime,
        Scheduler(runtime, project_directory.path),
    ):
        await both_ended.wait()
        first = {run.job: run.status for run in await runtime.runs()}
        runtime.cancel_all()
    assert first == {"a": "running", "b": "failed", "c": "succeeded"}


async def test_null_key_is_not_loaded_repeatedly(project_directory):
    project_directory.write("in.csv", "shop,day,sold\n1,mon,5\n2,,6\n")
    project_directory.run_sql("CREATE TABLE t (shop TEXT, day TEXT, sold TEXT)")
    package = """
        connections: {{dw: "sqlite:///dw.db"}}
        tasks:
          load:
            flow:
              r: {{read: {{file: in.csv}}}}
              w:
                write: {{connection: dw, table: t, mode: upsert, keys: [shop, day]}}
                on_error: {}
              {}
    """
    assert "line 3" in await project_directory.expect_failure(package.format("fail", ""))
    for _ in range(2):
        await project_directory.expect_success(
            package.format("redirect", "x: {input: w.errors, write: {file: x.csv}}")
        )
    assert project_directory.run_sql("SELECT * FROM t") == [("1", "mon", "5")]
    assert "2,,6" in project_directory.read("x.csv")
