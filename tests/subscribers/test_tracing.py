"""OpenTelemetry spans of runs and tasks."""

import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from packtrain import Foreach, Package, RefusedError, Runtime, Task

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
SPAN_ID = "b7ad6b7169203331"


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    tracer_provider = TracerProvider(shutdown_on_exit=False)
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    return tracer_provider


@pytest.fixture
async def traced_runtime(provider):
    async with Runtime(tracer_provider=provider) as runtime:
        yield runtime


def list_edges(exporter):
    """Return the sorted pairs of a span's path or name, and that of its parent."""
    spans = exporter.get_finished_spans()
    names = {
        span.context.span_id: span.attributes.get("packtrain.path", span.name) for span in spans
    }
    return sorted(
        (names[span.context.span_id], names[span.parent.span_id]) for span in spans if span.parent
    )


def get_span(exporter, name):
    [span] = [span for span in exporter.get_finished_spans() if span.name == name]
    return span


async def test_spans_nest_from_the_host_to_the_code_of_tasks(traced_runtime, provider, exporter):
    tracer = provider.get_tracer("host")

    def query_in_thread(ctx):
        tracer.start_span(f"query {ctx.variables['item']}").end()

    loop = Foreach(items=["a", "b"], as_="item", parallel=True, tasks={"t": Task(query_in_thread)})
    with tracer.start_as_current_span("request") as host_span:
        await traced_runtime.run(Package("p", tasks={"each": Task(loop)}))
        assert trace.get_current_span() is host_span
    assert list_edges(exporter) == [
        ("p", "request"),
        ("p/each", "p"),
        ("p/each[1]", "p/each"),
        ("p/each[1]/t", "p/each[1]"),
        ("p/each[2]", "p/each"),
        ("p/each[2]/t", "p/each[2]"),
        ("query a", "p/each[1]/t"),
        ("query b", "p/each[2]/t"),
    ]


async def test_spans_have_row_counts_and_masked_errors(traced_runtime, exporter, project_directory):
    project_directory.write("in.csv", "n\n1\n2\n3\n")
    package = """
        parameters: {token: {sensitive: true}}
        tasks:
          copy: {flow: {source: {read: in.csv}, target: {write: out.csv}}}
          call: {after: [copy], retries: 1, fail: {expr: '"rejected " + @token'}}
    """
    await traced_runtime.run(
        project_directory.write("p.yaml", package),
        parameters={"token": "hunter2-token"},
        traceparent=f"00-{TRACE_ID}-{SPAN_ID}-01",
    )
    spans = exporter.get_finished_spans()
    assert get_span(exporter, "p/copy").attributes["packtrain.counts.source"] == 3
    assert [
        (span.attributes["packtrain.attempt"], span.status.status_code)
        for span in spans
        if span.name == "p/call"
    ] == [(1, trace.StatusCode.ERROR), (2, trace.StatusCode.ERROR)]
    run_span = get_span(exporter, "p")
    assert run_span.attributes["packtrain.status"] == "failed"
    assert (run_span.context.trace_id, run_span.parent.span_id) == (
        int(TRACE_ID, 16),
        int(SPAN_ID, 16),
    )
    assert "hunter2" not in "".join(span.to_json() for span in spans)


async def test_task_span_is_current_under_every_executor(
    traced_runtime, exporter, project_directory, executor
):
    project_directory.write(
        "steps.py",
        """
        from opentelemetry import trace

        def read_span_id(ctx):
            ctx.variables["span_id"] = str(trace.get_current_span().get_span_context().span_id)
        """,
    )
    project_directory.write("child.yaml", "tasks: {t: {python: 'steps:read_span_id'}}")
    package = {
        "variables": {"span_id": ""},
        "tasks": {"c": {"package": {"name": "child", "executor": executor}}},
    }
    result = await traced_runtime.run(project_directory.write("p.yaml", json.dumps(package)))
    result.raise_for_status()
    assert result.variables["span_id"] == str(get_span(exporter, "p/c/child/t").context.span_id)
    assert list_edges(exporter) == [
        ("p/c", "p"),
        ("p/c/child", "p/c"),
        ("p/c/child/t", "p/c/child"),
    ]


async def test_invalid_setup_function_is_rejected(monkeypatch):
    monkeypatch.setenv("PACKTRAIN_OTEL_SETUP", "os:getpid")
    with pytest.raises(RefusedError, match="did not call set_tracer_provider"):
        await Runtime().__aenter__()


def test_run_imports_no_opentelemetry():
    program = """
import asyncio, sys
from packtrain import Package, Runtime, Task

async def main():
    async with Runtime() as runtime:
        await runtime.run(Package("p", tasks={"t": Task(log="t")}))

asyncio.run(main())
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
