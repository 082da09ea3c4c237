"""A project's `subscriptions`, embedded and under the daemon, with its metrics and event stream."""

import asyncio
import json
import os
from contextlib import asynccontextmanager

import aiohttp
import pytest

from packtrain import RefusedError, Runtime
from packtrain.events import RunFinished
from support.project_directory import COMMAND

PLUGIN_SOURCE = """
from pathlib import Path

from packtrain import Subscriber

class Audit(Subscriber):
    file: Path

    async def handle(self, event):
        if self.file.with_name("down").exists():
            raise ConnectionError
        with self.file.open("a") as file:
            print(event.run, event.path, file=file)
"""
TRACING_SOURCE = """
import json
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

class FlushToFile(SimpleSpanProcessor):
    def force_flush(self, timeout_millis=0):
        with Path(__file__).with_name("spans.jsonl").open("a") as file:
            for span in self.span_exporter.get_finished_spans():
                print(json.dumps([span.name, span.context.span_id, span.parent.span_id]), file=file)
        self.span_exporter.clear()

def set_up():
    provider = TracerProvider()
    provider.add_span_processor(FlushToFile(InMemorySpanExporter()))
    trace.set_tracer_provider(provider)

def create_span(ctx):
    trace.get_tracer("task").start_span("query").end()
"""
AUDIT = {"subscriber": "test.audit", "settings": {"file": "audit.txt"}, "events": "task_finished"}


@pytest.fixture
def site(tmp_path_factory):
    """A directory that is added to the import path."""
    return tmp_path_factory.mktemp("site")


@pytest.fixture
def write_project(project_directory, monkeypatch, site):
    (site / "audit_plugin.py").write_text(PLUGIN_SOURCE)
    metadata = site / "audit_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: audit-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[packtrain.subscribers]\ntest.audit = audit_plugin:Audit\n"
    )
    monkeypatch.syspath_prepend(site)

    def write(**keys):
        project = {"name": "dw", "subscriptions": {"audit": AUDIT | keys}}
        project_directory.write("project.yaml", json.dumps(project))
        project_directory.write("packages/load.yaml", "tasks: {a: {log: a}, b: {after: a, log: b}}")
        return project_directory.path

    return write


async def test_project_subscription_catches_up_and_omits_other_projects(
    write_project, project_directory, tmp_path_factory
):
    directory = write_project(path="*/b")
    other_package = tmp_path_factory.mktemp("other") / "other.yaml"
    other_package.write_text("tasks: {b: {log: b}}")
    project_directory.write("down", "")
    async with Runtime(state=directory / "state.db") as runtime:
        first = await runtime.run(directory)
        await runtime.run(other_package)
    (directory / "down").unlink()
    async with Runtime(state=directory / "state.db") as runtime:
        second = await runtime.run(directory)
    assert project_directory.read("audit.txt") == f"{first.id} load/b\n{second.id} load/b\n"

    listing = project_directory.run_cli("subscriptions", "--json", "--state", "state.db").stdout
    assert [(cursor["name"], cursor["lag"]) for cursor in json.loads(listing)] == [("dw/audit", 0)]


async def test_project_subscription_works_without_a_state_file(
    write_project, project_directory, runtime
):
    result = await runtime.run(write_project(path="*/a"))
    assert project_directory.read("audit.txt") == f"{result.id} load/a\n"


async def test_project_subscription_with_an_unknown_event_is_rejected(
    write_project, persistent_runtime
):
    directory = write_project(events="task_finishd")
    with pytest.raises(RefusedError, match=r"subscriptions.audit: .*task_finishd.*task_finished"):
        await persistent_runtime.run(directory)
    [problem] = await persistent_runtime.validate(directory)
    assert "task_finishd" in problem.message


@asynccontextmanager
async def serve_project(project_directory, **variables):
    """Yield an HTTP session of a daemon that has the environment `variables`."""
    command = [*COMMAND, "serve", project_directory.path, "--port", "0"]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, env=os.environ | variables
    )
    try:
        address = await anext(
            line.split()[-1].decode() async for line in process.stdout if b"Serving" in line
        )
        headers = {"Authorization": f"Bearer {project_directory.read('.packtrain/state.db-token')}"}
        async with aiohttp.ClientSession(
            f"{address}/", headers=headers, raise_for_status=True
        ) as session:
            yield session
    finally:
        process.terminate()
        await process.communicate()


async def read_event_ids(session, run_id, headers):
    async with session.get(f"api/runs/{run_id}/events", headers=headers) as response:
        lines = (await response.text()).splitlines()
    ids = [int(line.removeprefix("id: ")) for line in lines if line.startswith("id: ")]
    events = [
        json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")
    ]
    assert ids == [event["sequence"] for event in events]
    return ids


async def test_daemon_delivers_streams_and_traces_the_events_of_a_worker(
    write_project, project_directory, site
):
    write_project(path="load/c")
    project_directory.write(
        "packages/load.yaml", "tasks: {c: {package: {name: child, executor: process}}}"
    )
    project_directory.write(
        "packages/child.yaml", "tasks: {t: {python: 'tracing_setup:create_span'}}"
    )
    (site / "tracing_setup.py").write_text(TRACING_SOURCE)
    variables = {"PYTHONPATH": str(site), "PACKTRAIN_OTEL_SETUP": "tracing_setup:set_up"}
    finished_events = asyncio.Queue()
    async with (
        serve_project(project_directory, **variables) as session,
        Runtime(state=project_directory / ".packtrain/state.db") as runtime,
        runtime.subscribe(finished_events.put, RunFinished),
    ):
        headers = {"traceparent": f"00-{1:032x}-{7:016x}-01"}
        body = {"project": "dw", "package": "load"}
        async with session.post("api/runs", json=body, headers=headers) as response:
            run_id = (await response.json())["id"]
        finished = await finished_events.get()
        assert (finished.run, finished.status) == (run_id, "succeeded")
        ids = await read_event_ids(session, run_id, {})
        assert ids[-1] == finished.sequence
        assert await read_event_ids(session, run_id, {"Last-Event-ID": str(ids[2])}) == ids[3:]
        async with session.get("api/metrics") as response:
            assert 'packtrain_subscription_lag_events{name="dw/audit"}' in await response.text()
    assert project_directory.read("audit.txt") == f"{run_id} load/c\n"
    spans = [json.loads(line) for line in (site / "spans.jsonl").read_text().splitlines()]
    names = {7: "caller"} | {span_id: name for name, span_id, _ in spans}
    assert {name: names[parent_id] for name, _, parent_id in spans} == {
        "load": "caller",
        "load/c": "load",
        "load/c/child": "load/c",
        "load/c/child/t": "load/c/child",
        "query": "load/c/child/t",
    }
