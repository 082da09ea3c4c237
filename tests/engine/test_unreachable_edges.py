import json

import pytest

GUARD = {"after": [{"task": "report", "when": "@rows == 0"}], "fail": "the extract is empty"}


def build_tasks(guard=GUARD, **publish):
    return {
        "report": {"log": "counted"},
        "guard": guard,
        "publish": {"after": ["guard"], "log": "published"} | publish,
    }


def build_package(tasks, rows=10, **settings):
    return json.dumps({"variables": {"rows": rows}, "tasks": tasks, **settings})


@pytest.mark.parametrize(
    "package",
    [
        build_package(build_tasks()),
        build_package(build_tasks(), delay_validation=True),
        build_package(build_tasks(GUARD | {"allow_failure": True})),
        build_package(build_tasks(GUARD | {"fail": {"expr": '"empty"'}})),
        build_package(build_tasks(after=["report", "guard"])),
        build_package(build_tasks(join="any")),
        build_package({"all": {"delay_validation": True, "sequence": {"tasks": build_tasks()}}}),
        build_package({"all": {"foreach": {"items": [1], "tasks": build_tasks()}}}),
        build_package({"load": {"log": "loaded"}}, handlers={"error": {"tasks": build_tasks()}}),
    ],
)
async def test_success_edge_from_fail_task_is_rejected_before_any_task_runs(
    project_directory, package
):
    [problem] = await project_directory.validate(package)
    assert problem.severity == "error"
    assert problem.path.endswith("/publish")
    assert 'disabled: {expr: "@rows > 0"}' in problem.message
    assert "'publish' would never run" in await project_directory.expect_failure(package)
    assert not {"main/report", "main/all", "main/load"} & set(project_directory.started)


@pytest.mark.parametrize(("rows", "status"), [(10, "succeeded"), (0, "failed")])
async def test_guard_disabled_by_expression_publishes_only_good_data(
    project_directory, rows, status
):
    guard = {"after": ["report"], "disabled": {"expr": "@rows > 0"}, "fail": "empty"}
    result = await project_directory.run(build_package(build_tasks(guard), rows))
    assert (result.status, "published" in project_directory.log) == (status, rows > 0)


@pytest.mark.parametrize(
    "edge", [{"outcome": "failure"}, {"outcome": "completion"}, {"or_when": "@rows == 0"}]
)
async def test_edge_that_holds_after_failure_is_valid(project_directory, edge):
    package = build_package(build_tasks(after=[{"task": "guard"} | edge]), rows=0)
    assert await project_directory.expect_failure(package) == "the extract is empty"
    assert "published" in project_directory.log


async def test_join_any_with_another_edge_only_warns(project_directory):
    package = build_package(build_tasks(after=["guard", "report"], join="any"))
    assert [problem.severity for problem in await project_directory.validate(package)] == [
        "warning"
    ]
    await project_directory.expect_success(package)
    assert "published" in project_directory.log


async def test_replaced_fail_task_can_succeed(project_directory):
    await project_directory.expect_success(
        build_package(build_tasks(), rows=0), replace={"guard": lambda ctx: None}
    )
    assert "published" in project_directory.log


async def test_fail_task_skipped_by_job_can_succeed(project_directory, runtime):
    project_directory.write("project.yaml", "jobs: {nightly: {package: load, skip: [guard]}}")
    project_directory.write("packages/load.yaml", build_package(build_tasks(), rows=0))
    assert await runtime.validate(project_directory.path) == []
    assert (await runtime.run(project_directory.path, "nightly")).tasks[
        "publish"
    ].status == "succeeded"
