"""SQL files and child packages, in deployed versions and on resume."""

import json

import pytest

from packtrain import RefusedError
from packtrain.runtime.services.operations import Operations
from packtrain.state import catalog

GATE = {"after": ["work"], "delay_validation": True, "file": {"copy": "ready", "to": "seen"}}


def write_package(project_directory, name, tasks, **settings):
    project_directory.write(f"packages/{name}.yaml", json.dumps({"tasks": tasks, **settings}))


def build_query_task(file, **settings):
    return {"sql": {"connection": "dw", "file": file, "into": {"value": 0}, **settings}}


@pytest.fixture
def project(project_directory):
    project_directory.write(
        "project.yaml", '{name: sales, main: main, connections: {dw: "sqlite:///dw.db"}}'
    )
    project_directory.run_sql("CREATE TABLE orders (id int)")
    return project_directory


@pytest.fixture
def deploy(project, persistent_runtime):
    async def deploy_project():
        return await Operations(persistent_runtime.launcher).deploy(project.path, None, False)

    return deploy_project


async def get_deployed_value(runtime):
    result = await runtime.run("catalog:sales")
    result.raise_for_status()
    return result.variables["value"]


async def test_rollback_restores_sql_file_under_every_executor(
    project, persistent_runtime, deploy, executor
):
    call = {"package": {"name": "child", "executor": executor}}
    write_package(project, "main", {"call": call}, variables={"value": ""})
    write_package(project, "child", {"work": build_query_task("sql/2027-01/query.sql")})
    project.write("sql/2027-01/query.sql", "SELECT 'v1'")
    await deploy()
    project.write("sql/2027-01/query.sql", "SELECT 'v2'")
    assert await get_deployed_value(persistent_runtime) == "v1"
    version, _ = await deploy()
    assert (version.number, version.has_changes()) == (2, False)
    assert await get_deployed_value(persistent_runtime) == "v2"
    await persistent_runtime.launcher.repository.catalog.activate("sales", None, force=False)
    (project / "sql/2027-01/query.sql").unlink()
    assert await get_deployed_value(persistent_runtime) == "v1"


async def test_deployment_freezes_sql_file_named_by_expression(project, persistent_runtime, deploy):
    work = build_query_task({"expr": '@directory + "/../query.sql"'})
    variables = {"value": "", "directory": str(project / "packages")}
    write_package(project, "main", {"work": work}, variables=variables)
    project.write("query.sql", "SELECT 'v1'")
    await deploy()
    project.write("query.sql", "SELECT 'half")
    assert await get_deployed_value(persistent_runtime) == "v1"


async def test_deployment_freezes_child_named_by_file(project, persistent_runtime, deploy):
    call = {"package": {"file": "packages/child.yaml"}}
    write_package(project, "main", {"call": call}, variables={"value": ""})
    write_package(project, "child", {"work": {"set": {"value": '"v1"'}}})
    await deploy()
    write_package(project, "child", {"work": {"set": {"value": '"v2"'}}})
    assert await get_deployed_value(persistent_runtime) == "v1"


@pytest.mark.parametrize(
    "work",
    [
        build_query_task("query.sql") | {"delay_validation": True},
        build_query_task("query.sql", generated=True),
    ],
)
async def test_generated_sql_file_overrides_stale_frozen_copy(
    project, persistent_runtime, deploy, work
):
    generate = {"process": ["sh", "-c", "echo \"SELECT 'new'\" > query.sql"]}
    tasks = {"generate": generate, "work": work | {"after": ["generate"]}}
    write_package(project, "main", tasks, variables={"value": ""})
    project.write("query.sql", "SELECT 'stale'")
    await deploy()
    assert await get_deployed_value(persistent_runtime) == "new"


async def test_version_without_sql_files_reads_project_directory(project, persistent_runtime):
    write_package(project, "main", {"work": build_query_task("q.sql")}, variables={"value": ""})
    files = catalog.read_project_files(project.path)
    await persistent_runtime.launcher.repository.catalog.add("sales", project.path, None, files)
    project.write("q.sql", "SELECT 'live'")
    assert await get_deployed_value(persistent_runtime) == "live"


async def test_deploy_warns_of_sql_file_outside_project(
    project, persistent_runtime, deploy, tmp_path_factory
):
    file = tmp_path_factory.mktemp("shared") / "query.sql"
    file.write_text("SELECT 'v1'")
    write_package(project, "main", {"work": build_query_task(str(file))}, variables={"value": ""})
    _, [warning] = await deploy()
    assert f"{file} is not frozen" in warning.message
    file.write_text("SELECT 'v2'")
    assert await get_deployed_value(persistent_runtime) == "v2"


async def run_until_gate(project, runtime, work, **request):
    """Run `work`, then fail at a task that succeeds on resume."""
    write_package(project, "main", {"work": work, "gate": GATE}, variables={"value": ""})
    result = await runtime.run(project.path, **request)
    assert result.error.path == "main/gate"
    project.write("ready", "")


async def test_resume_rejects_edited_sql_file_of_finished_task(
    project, persistent_runtime, executor
):
    write_package(project, "child", {"query": build_query_task("query.sql")})
    project.write("query.sql", "SELECT 'v1'")
    await run_until_gate(
        project, persistent_runtime, {"package": {"name": "child", "executor": executor}}
    )
    project.write("query.sql", "SELECT 'v2'")
    with pytest.raises(RefusedError, match="main/work/child/query had finished"):
        await persistent_runtime.resume()
    assert (await persistent_runtime.resume(redo=["work/child/query"])).variables["value"] == "v2"


@pytest.mark.parametrize("is_archived", [False, True])
async def test_resume_accepts_unchanged_or_archived_sql_file(
    project, persistent_runtime, is_archived
):
    file = project.write("query.sql", "SELECT 'v1'")
    await run_until_gate(project, persistent_runtime, build_query_task("query.sql"))
    project.write("query.sql", "SELECT 'v1'")
    if is_archived:
        file.unlink()
    assert (await persistent_runtime.resume()).status == "succeeded"


async def test_resume_accepts_fix_only_to_sql_file_of_failed_pass(project, persistent_runtime):
    loop = {"files": "*.sql", "tasks": {"query": build_query_task({"expr": "@item"})}}
    write_package(project, "main", {"loop": {"foreach": loop}}, variables={"value": ""})
    project.write("a.sql", "SELECT 'a'")
    project.write("b.sql", "SELEC 'b'")
    assert (await persistent_runtime.run(project.path)).status == "failed"
    project.write("a.sql", "SELECT 'edited'")
    project.write("b.sql", "SELECT 'b'")
    with pytest.raises(RefusedError, match="main/loop/query had finished"):
        await persistent_runtime.resume()
    project.write("a.sql", "SELECT 'a'")
    assert (await persistent_runtime.resume()).variables["value"] == "b"


async def test_resume_accepts_sql_file_that_each_pass_generates(project, persistent_runtime):
    generate = {"process": ["sh", "-c", "echo \"SELECT '$0'\" > query.sql", {"expr": "@item"}]}
    query = build_query_task("query.sql") | {"after": ["generate"]}
    project.write("query.sql", "")
    loop = {"items": ["a", "b"], "tasks": {"generate": generate, "query": query}}
    await run_until_gate(project, persistent_runtime, {"foreach": loop})
    assert (await persistent_runtime.resume()).status == "succeeded"


@pytest.mark.parametrize(
    "child",
    [
        {"file": r"D:\etl\child.yaml"},
        {"file": {"expr": r'"D:\\etl\\" + "child.yaml"'}},
        {"name": {"expr": '"chi" + "ld"'}},
    ],
)
@pytest.mark.parametrize(
    ("edited_tasks", "path"),
    [
        ({"first": {"log": "v2"}}, "main/work/child/first"),
        ({"first": {"log": "v1"}, "second": {"log": "new"}}, "main/work/child"),
    ],
)
async def test_resume_rejects_edited_child(project, persistent_runtime, child, edited_tasks, path):
    write_package(project, "child", {"first": {"log": "v1"}})
    map_paths = {r"D:\etl": str(project / "packages")}
    await run_until_gate(project, persistent_runtime, {"package": child}, map_paths=map_paths)
    write_package(project, "child", edited_tasks)
    with pytest.raises(RefusedError, match=f"{path} had finished"):
        await persistent_runtime.resume()
    write_package(project, "child", {"first": {"log": "v1"}})
    assert (await persistent_runtime.resume()).status == "succeeded"
