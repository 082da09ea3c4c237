"""Parameters that are required only if used, and initial value overrides for variables."""

import pytest

from packtrain import Child, Package, Project, Task
from packtrain.errors import RefusedError

IF_USED = {"key": {"type": "string", "required": "if_used"}}


@pytest.mark.parametrize("executor", ["coroutine", "process"])
async def test_missing_parameter_fails_only_on_read_and_resume_can_provide_it(
    persistent_runtime, call_recorder, project_directory, executor
):
    project_directory.write(
        "steps.py", "def copy(ctx): ctx.variables['seen'] = ctx.parameters['key']"
    )
    child = Package(name="child", tasks={"copy": Task(python="steps:copy")})
    tasks = {
        "first": Task(call_recorder),
        "call": Task(Child(child, executor=executor), after="first"),
    }
    package = Package(name="p", variables={"seen": ""}, tasks=tasks)
    project = Project(
        name="dw", folder=project_directory.path, parameters=IF_USED, packages=[package]
    )
    assert await persistent_runtime.validate(project, "p") == []
    assert "'key' is required" in (await persistent_runtime.run(project, "p")).error.message
    resumed = await persistent_runtime.resume(parameters={"key": "k"})
    assert (resumed.variables["seen"], call_recorder.names) == ("k", ["first"])


@pytest.mark.parametrize("file", ["project.yaml", "packages/p.yaml"])
async def test_default_that_reads_missing_parameter_rejects_start(project_directory, runtime, file):
    project_directory.write("project.yaml", "")
    project_directory.write("packages/p.yaml", "tasks: {}")
    declared = (
        "{key: {type: string, required: if_used}, b: {type: string, default: {expr: '@key'}}}"
    )
    project_directory.write(file, f"parameters: {declared}")
    assert await runtime.validate(project_directory.path, "p") == []
    with pytest.raises(RefusedError, match="'key' is required"):
        await runtime.run(project_directory.path, "p")


async def test_variable_override_persists_through_retries_and_resumes(
    persistent_runtime, call_recorder
):
    tasks = {
        "add": Task(set={"n": "@n + 1"}),
        "flaky": Task(call_recorder.create_failing_action(3), after="add"),
    }
    package = Package(name="p", variables={"n": 0, "m": 0}, tasks=tasks, retries=1)
    await persistent_runtime.run(package, parameters={"n": "5", "User::m": "7"})
    with pytest.raises(RefusedError, match="n was 5 and is now 6"):
        await persistent_runtime.resume(parameters={"n": "6"})
    assert (await persistent_runtime.resume()).variables == {"n": 6, "m": 7}


async def test_variable_override_does_not_apply_to_recursive_call(runtime):
    tasks = {
        "note": Task(set={"all": "@all + @own"}),
        "again": Task(Child("p"), after="note", disabled="LEN(@all) == 2"),
    }
    variables = {"own": "d", "all": {"value": "", "inherit": True}}
    package = Package(name="p", variables=variables, tasks=tasks)
    assert (await runtime.run(package, parameters={"own": "g"})).variables["all"] == "gd"


async def test_variable_override_names_checkpoint_file(project_directory):
    package = """
        variables: {region: none}
        checkpoint: {file: {expr: '@region + ".json"'}}
        tasks: {t: {process: ["false"]}}
    """
    await project_directory.expect_failure(package, parameters={"region": "north"})
    assert [file.name for file in project_directory.path.glob("*.json")] == ["north.json"]


async def test_loop_over_empty_path_does_not_list_project_files(project_directory):
    package = "variables: {inbox: ''}\ntasks: {l: {foreach: {files: {expr: '@inbox'}, tasks: {}}}}"
    assert "empty" in await project_directory.expect_failure(package)
