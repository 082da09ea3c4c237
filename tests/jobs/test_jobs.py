"""Jobs: task selection, parameters, failure policies and task order."""

import asyncio
from datetime import datetime

import pytest

from packtrain import DefinitionError, Runtime
from packtrain.errors import OverlapError, RefusedError

NOTE, GATE = {"python": "steps:note"}, {"python": "steps:gate"}
STAGES = {
    "stage": {"sequence": {"tasks": {"a": NOTE, "b": NOTE}}},
    "facts": {"after": "stage", **NOTE},
    "cube": {"after": "facts", **NOTE},
}
YESTERDAY = {"day": {"expr": '(DT_DBDATE)DATEADD("dd", -1, @[System::ScheduledTime])'}}
DAY = {"parameters": {"day": {"type": "date", "required": True}}}


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, ["stage/a", "stage/b", "facts", "cube"]),
        ({"only": ["stage", "cube"]}, ["stage/a", "stage/b", "cube"]),
        ({"only": ["stage/b"]}, ["stage/b"]),
        ({"skip": ["a", "facts"]}, ["stage/b", "cube"]),
    ],
)
async def test_job_runs_only_selected_tasks(project, runtime, selection, expected):
    result = await runtime.run(project(STAGES, {"order": "serial", **selection}), "nightly")
    assert (result.status, project.notes()) == ("succeeded", expected)


async def test_job_with_unknown_task_is_rejected(project, runtime):
    with pytest.raises(RefusedError, match="did you mean 'facts'"):
        await runtime.run(project(STAGES, {"skip": ["fcats"]}))
    assert (
        "did you mean 'facts'"
        in (await runtime.validate(project(STAGES, {"only": "fcats"})))[0].message
    )


async def test_job_parameters_are_evaluated_once_in_the_schedule_time_zone(
    project, persistent_runtime, project_directory
):
    schedules = [{"at": "00:30", "timezone": "Europe/Vilnius"}]
    target = project({"t": GATE}, {"parameters": YESTERDAY, "schedules": schedules}, DAY)
    assert await persistent_runtime.validate(target) == []
    await persistent_runtime.run(target, scheduled_time=datetime(2026, 3, 1, 0, 30))
    project_directory.write("open", "")
    await persistent_runtime.resume()
    await persistent_runtime.run(target, parameters={"day": "2020-02-02"})
    assert project.notes() == ["t 2026-02-28", "t 2026-02-28", "t 2020-02-02"]


async def test_fail_package_starts_only_failure_and_completion_branches(
    project, persistent_runtime, project_directory
):
    tasks = {
        "bad": GATE,
        "other": NOTE,
        "alert": {"after": {"task": "bad", "outcome": "failure"}, **NOTE},
        "page": {"after": "alert", **NOTE},
        "cleanup": {"after": {"task": "bad", "outcome": "completion"}, **NOTE},
    }
    package = {"handlers": {"error": {"tasks": {"h": NOTE}}}}
    result = await persistent_runtime.run(project(tasks, {"max_threads": 1}, package))
    assert (result.status, result.tasks["other"].status) == ("failed", "not_run")
    assert project.notes() == ["bad", "bad/on:error/h", "alert", "page", "cleanup"]
    project_directory.write("open", "")
    assert (await persistent_runtime.resume()).tasks["other"].status == "succeeded"


@pytest.mark.parametrize(
    ("on_failure", "expected"),
    [
        ("fail_package", ["bad"]),
        ("continue", ["bad", "independent"]),
        ("retry_step", ["bad", "independent", "bad"]),
    ],
)
async def test_on_failure_decides_which_tasks_start(project, runtime, on_failure, expected):
    tasks = {"bad": GATE, "dependent": {"after": "bad", **NOTE}, "independent": NOTE}
    result = await runtime.run(project(tasks, {"on_failure": on_failure, "max_threads": 1}))
    assert (result.status, project.notes()) == ("failed", expected)


async def test_retry_step_waits_and_resumes_at_the_failed_task(project, runtime):
    job = {"on_failure": "retry_step", "retries": 2, "retry_wait": "10ms"}
    run = await runtime.start(project({"a": NOTE, "b": {"after": "a", **GATE}}, job))
    waits = [event.wait async for event in run.events() if event.event == "task_retrying"]
    assert ((await run.wait()).status, waits) == ("failed", [0.01, 0.01])
    assert project.notes() == ["a", "b", "b", "b"]


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("serial", "plain dim fact big_dim big_fact"),
        ("execution_number", "plain dim fact big_dim big_fact"),
        ("classification", "big_fact big_dim fact dim plain"),
        ("execution_time", "fact plain dim big_dim big_fact"),
        ("critical_path", "fact plain dim big_dim big_fact"),
    ],
)
async def test_order_applies_across_child_packages(
    project, persistent_runtime, project_directory, order, expected
):
    project_directory.write(
        "packages/table.yaml", "parameters: {s: 0.0}\ntasks: {w: {wait: {expr: '@s'}}}"
    )
    classes = {
        "plain": None,
        "dim": "dimension",
        "fact": "fact",
        "big_dim": "large_dimension",
        "big_fact": "large_fact",
    }
    seconds = {"fact": 0.16, "plain": 0.12, "dim": 0.08, "big_dim": 0.04, "big_fact": 0}
    tasks = {
        name: {
            "classification": kind,
            "package": {"name": "table", "parameters": {"s": seconds[name]}},
        }
        for name, kind in classes.items()
    }
    target = project(tasks, {"order": order, "max_threads": 1})
    for _ in range(2 if order in ("execution_time", "critical_path") else 1):
        run = await persistent_runtime.start(target)
        started = [
            event.path.split("/")[1]
            async for event in run.events()
            if event.event == "task_started" and event.kind == "wait"
        ]
    assert " ".join(started) == expected


@pytest.mark.parametrize("has_state", [True, False])
async def test_job_rejects_overlapping_run(project, project_directory, has_state):
    target = project({"t": {"wait": "1h"}})
    async with Runtime(state=project_directory / "s.db" if has_state else None) as runtime:
        first = await runtime.start(target)
        with pytest.raises(OverlapError, match="already running"):
            await runtime.start(target)
        first.cancel()
        await first.wait()
        await asyncio.wait_for(runtime.start(target), 5)


@pytest.mark.parametrize(
    ("job", "expected_message"),
    [
        ({"retries": 2}, "only with on_failure: retry_step"),
        ({"notify": {"failure": ["nobody"]}}, "unknown notification 'nobody'"),
        ({"finish_by": "06:00"}, "needs someone to tell"),
        ({"schedules": [{"at": "25:00"}]}, "not a time of day"),
        ({"schedules": [{"every": "1h", "at": "10:00"}]}, "exactly one of"),
        ({"schedules": [{"every": "500ms"}]}, "from 1s up"),
        ({"schedules": [{"cron": "@daily"}]}, "not a cron line"),
        ({"schedules": [{"at": "1:00", "days": ["mno"]}]}, "did you mean 'mon'"),
        (
            {"schedules": [{"at": "1:00", "timezone": "Europe/Vilnus"}]},
            "did you mean 'Europe/Vilnius'",
        ),
    ],
)
async def test_invalid_job_setting_is_reported(project, runtime, job, expected_message):
    with pytest.raises(DefinitionError, match=expected_message):
        await runtime.load(project(job=job))


def test_backfill_runs_each_firing_oldest_first_and_stops_at_a_failure(project, project_directory):
    job = {"parameters": YESTERDAY, "schedules": {"at": "02:00", "days": ["mon", "tue", "fri"]}}
    project({"t": GATE}, job, DAY)
    command = ["backfill", ".", "nightly", "--from", "2026-12-21", "--to", "2026-12-25"]
    assert (project_directory.run_cli(*command).returncode, project.notes()) == (
        1,
        ["t 2026-12-20"],
    )
    project_directory.write("open", "")
    assert project_directory.run_cli(*command).returncode == 0
    assert project.notes()[1:] == ["t 2026-12-20", "t 2026-12-21", "t 2026-12-24"]
