"""The API routes that the web page uses: reports, the log, parameters and sign-in."""

import asyncio
import socket
import time

import aiohttp
import pytest
import uvicorn

from packtrain import Child, Daemon, Package, Task
from packtrain.daemon.api.signed_tokens import CredentialSigner
from packtrain.daemon.report.report_builder import ReportBuilder
from packtrain.runtime.services.operations import Operations
from support.servers import HOST


@pytest.fixture
async def daemon(project_directory):
    async with Daemon(project_directory / "state.db") as daemon:
        yield daemon


@pytest.fixture
async def session(daemon):
    config = uvicorn.Config(daemon.app("sesame"), lifespan="off", log_config=None, ws="none")
    server = uvicorn.Server(config)
    listener = socket.create_server((HOST, 0))
    server_task = asyncio.create_task(server.serve([listener]))
    origin = f"http://{HOST}:{listener.getsockname()[1]}"
    async with aiohttp.ClientSession(f"{origin}/api/", headers={"Origin": origin}) as session:
        yield session
    server.should_exit = True
    await server_task


@pytest.fixture
def get_json(session):
    async def get_json(path, status=200, **query):
        headers = {"Authorization": "Bearer sesame"}
        async with session.get(path, params=query, headers=headers) as response:
            assert response.status == status, await response.text()
            return await response.json() if status != 204 else None

    return get_json


@pytest.fixture
def deploy(daemon, project_directory):
    async def deploy(project="", **packages):
        project_directory.write("dw/project.yaml", f"name: dw\n{project}")
        for name, text in packages.items():
            project_directory.write(f"dw/packages/{name}.yaml", text)
        await Operations(daemon.runtime.launcher).deploy(
            project_directory / "dw", None, offline=True
        )

    return deploy


def index_by_path(report):
    paths = []
    for task in report["tasks"]:
        parent_path = "" if task["parent"] is None else paths[task["parent"]]
        paths.append(f"{parent_path}/{task['name']}".replace("/[", "[").lstrip("/"))
    return dict(zip(paths, report["tasks"], strict=True))


def get_statuses(report):
    return {path.partition("/")[2]: task["status"] for path, task in index_by_path(report).items()}


def create_sleep_action(seconds):
    async def sleep(ctx):
        await asyncio.sleep(seconds)

    return sleep


async def test_report_separates_waiting_from_running_and_marks_critical_path(daemon, get_json):
    async def fail_first_attempt(ctx):
        assert ctx.attempt == 2

    inner = Package(
        "inner",
        tasks={"x": Task(create_sleep_action(0)), "y": Task(create_sleep_action(0.02), after="x")},
    )
    tasks = {
        "short": Task(create_sleep_action(0.03)),
        "queued": Task(fail_first_attempt, retries=1, retry_wait=0.05),
        "call": Task(Child(inner), after=["short", "queued"]),
    }
    result = await daemon.runtime.run(Package("p", tasks=tasks, max_parallel=1))
    tasks_by_path = index_by_path(await get_json(f"runs/{result.id}/report"))
    queued = tasks_by_path["p/queued"]
    first, second = queued["spans"]
    assert first[0] - queued["ready"] >= 0.025
    assert second[0] - first[1] >= 0.045
    assert tasks_by_path["p/call"]["ready"] == second[1]
    assert [edge["task"] for edge in tasks_by_path["p/call"]["after"]] == ["short", "queued"]
    assert [path for path, task in tasks_by_path.items() if not task.get("critical")] == ["p/short"]


async def test_report_uses_deployed_version_of_each_attempt(daemon, get_json, deploy):
    load = """
        variables: {n: 0}
        tasks:
          a: {set: {n: 0}}
          b: {after: a, set: {n: 1 / @n}}
          %s: {after: [{task: b, when: "@n >= 0"}], package: load}
        handlers:
          error: {tasks: {bad: {set: {n: 1 / @n}}, tell: {after: bad, set: {n: 2}}}}
    """
    await deploy(load=load % "again")
    run_id = (await daemon.runtime.run("catalog:dw")).id
    first = await get_json(f"runs/{run_id}/report")
    await get_json(f"runs/{run_id}/report", 204, known=first["stamp"])
    assert [run["id"] for run in await get_json("runs", unresolved="true")] == [run_id]
    await deploy(load=load.replace("package: load", "wait: 0") % "c")
    (await daemon.runtime.resume(run_id, done=["b"])).raise_for_status()
    assert await get_json("runs", unresolved="true") == []

    second = await get_json(f"runs/{run_id}/report", known=first["stamp"])
    top = {path: status for path, status in get_statuses(second).items() if "/" not in path}
    assert top == {"": "succeeded", "a": "restored", "b": "restored", "c": "succeeded"}
    assert get_statuses(second)["b/on:error/bad"] == "failed"
    assert index_by_path(second)["load/b"]["marked_done"]
    assert [(attempt["status"], attempt["version"]) for attempt in second["attempts"]] == [
        ("failed", 1),
        ("succeeded", 2),
    ]
    assert (await get_json(f"runs/{run_id}/report", attempt=1))["tasks"] == first["tasks"]
    assert index_by_path(first)["load/again"]["after"] == [{"task": "b", "when": "@n >= 0"}]
    assert index_by_path(first)["load/b/on:error/tell"]["after"] == [{"task": "bad"}]
    until = second["attempts"][0]["until"]
    assert (await get_json(f"runs/{run_id}/log", until=until, offset=-1))["lines"][0][
        "level"
    ] == "error"
    await get_json(f"runs/{run_id}/report", 404, attempt=3)


async def test_report_stamp_changes_if_run_ends_during_request(daemon, get_json, monkeypatch):
    started = asyncio.Queue()
    released = asyncio.Event()
    build_report = ReportBuilder.build_report

    async def wait_for_release(ctx):
        started.put_nowait(ctx.run_id)
        await released.wait()

    async def build_report_after_run_ends(*arguments):
        released.set()
        await running
        return await build_report(*arguments)

    monkeypatch.setattr(ReportBuilder, "build_report", build_report_after_run_ends)
    running = asyncio.ensure_future(
        daemon.runtime.run(Package("p", tasks={"hold": Task(wait_for_release)}))
    )
    report_path = f"runs/{await started.get()}/report"
    stale_report = await get_json(report_path)
    assert (await get_json(report_path, known=stale_report["stamp"]))["run"][
        "status"
    ] == "succeeded"


async def test_report_ignores_later_edit_or_removal_of_package_file(
    daemon, get_json, project_directory
):
    file = project_directory.write("p.yaml", "tasks: {a: {wait: 0}, b: {after: a, wait: 0}}")
    run_ids = [(await daemon.runtime.run(file)).id for _ in range(2)]
    project_directory.write("p.yaml", "tasks: {new: {wait: 0}, b: {after: new, wait: 0}}")
    for run_id in run_ids:
        tasks_by_path = index_by_path(await get_json(f"runs/{run_id}/report"))
        assert (sorted(tasks_by_path), tasks_by_path["p/b"]["after"]) == (
            ["p", "p/a", "p/b"],
            [{"task": "a"}],
        )
        file.unlink(missing_ok=True)


async def test_log_route_pages_and_filters_growing_log(daemon, get_json):
    lines_written = asyncio.Event()
    released = asyncio.Event()

    async def write_lines(ctx):
        for number in range(21_000):
            ctx.log.write("warning" if number % 1000 == 0 else "debug", f"Line {number}", {})
        await ctx.remember("so that the lines are on disk")
        lines_written.set()
        await released.wait()
        ctx.log.error("half a character: \udcff", table="100%_x")

    tasks = {"a": Task(write_lines), "ab": Task(create_sleep_action(0))}
    run = await daemon.runtime.start(Package("p", tasks=tasks))

    async def read_log(**query):
        body = await get_json(f"runs/{run.id}/log", **{"task": "p/a", "limit": 2, **query})
        return body["total"], [line["message"] for line in body["lines"]]

    await lines_written.wait()
    assert await read_log(offset=20_000) == (21_001, ["Line 19999", "Line 20000"])
    assert await read_log(level="warning") == (21, ["Line 0", "Line 1000"])
    released.set()
    await run.wait()
    assert await read_log(offset=-2) == (21_003, ["half a character: \udcff", "succeeded"])
    assert (await read_log(level="warning"))[0] == 22
    assert await read_log(text="LINE 2099") == (11, ["Line 2099", "Line 20990"])
    assert (await read_log(text="%_x"))[0] == 1
    assert await read_log(task="p/ab") == (2, ["started", "succeeded"])
    assert await read_log(offset=10**30, until=10**30) == (21_003, [])
    await get_json(f"runs/{run.id}/log", 400, level="loud")


async def test_parameters_route_reports_sources_without_secrets(get_json, deploy, monkeypatch):
    monkeypatch.setenv("FROM_OUTSIDE", "hunter2")
    project = """parameters:
        day: 1
        key: {default: hunter2, sensitive: true}
        copy: a hunter2 b
        url: "postgresql://etl:hunter3@db.example.com"
        outside: {env: FROM_OUTSIDE}\njobs: {j: {package: load, parameters: {rows: 5, at: {expr: GETDATE()}}}}"""
    load = "parameters: {day: {type: date, required: true}, rows: 1, at: {type: datetime}}"
    await deploy(project, load=load)
    form = await get_json("parameters", project="dw", job="j")
    assert {
        field["name"]: (field["type"], field["source"], field["default"]) for field in form
    } == {
        "day": ("date", None, None),
        "rows": ("int", "job", 5),
        "at": ("datetime", "job", None),
        "$Project::day": ("int", "default", 1),
        "key": ("string", "default", None),
        "copy": ("string", "default", None),
        "url": ("string", "default", None),
        "outside": (None, "variable", None),
    }
    await get_json("parameters", 404, project="dw", job="k")
    assert "/api/runs/{id}/log" in (await get_json("openapi.json"))["paths"]


async def test_sign_in_requires_token_or_unexpired_link(session, monkeypatch):
    async def get_status(method, path, **options):
        async with session.request(method, path, **options) as response:
            return response.status

    signer = CredentialSigner("sesame")
    now = time.time()
    key = signer.create_credential("link")
    cookie = signer.create_credential("cookie")
    for invalid_key in (
        "",
        "guess",
        "é\udcff.",
        f"9{key}",
        cookie,
        CredentialSigner("other").create_credential("link"),
    ):
        assert await get_status("POST", "sign-in", json={"key": invalid_key}) == 403
    assert await get_status("POST", "sign-in", json={"key": key}) == 200
    assert await get_status("GET", "runs", headers={"Authorization": f"Bearer {key}"}) == 401
    assert await get_status("GET", "runs", cookies={signer.cookie_name: key}) == 401

    signed_in = {"cookies": {signer.cookie_name: cookie}}
    assert await get_status("POST", "runs/0/cancel", **signed_in) == 404
    other_port = {"Origin": f"http://{HOST}:1"}
    assert await get_status("POST", "runs/0/cancel", headers=other_port, **signed_in) == 403
    del session.headers["Origin"]
    assert await get_status("POST", "runs/0/cancel", **signed_in) == 401

    monkeypatch.setattr(time, "time", lambda: now + 3700)
    assert await get_status("POST", "sign-in", json={"key": key}) == 403
    assert await get_status("GET", "runs", **signed_in) == 200
    monkeypatch.setattr(time, "time", lambda: now + 31 * 86400)
    assert await get_status("GET", "runs", **signed_in) == 401


def test_html_export_reports_unwritable_path(project_directory):
    project_directory.run_cli("run", project_directory.write("p.yaml", "tasks: {}"))
    process = project_directory.run_cli("show", "--html", "p.yaml/run.html")
    assert (process.returncode, "cannot write p.yaml/run.html" in process.stderr) == (2, True)
