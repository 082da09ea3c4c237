import asyncio
import threading

import pytest

from packtrain import Package, Task


async def test_async_function_runs_on_loop_and_sync_function_in_thread(runtime):
    threads = {}

    async def on_loop(ctx):
        threads["async"] = threading.current_thread()

    def in_thread(ctx):
        threads["sync"] = threading.current_thread()

    result = await runtime.run(Package(name="p", tasks={"a": Task(on_loop), "b": Task(in_thread)}))
    assert result.status == "succeeded"
    assert threads["async"] is threading.current_thread() is not threads["sync"]


async def test_function_receives_arguments_and_imports_sibling_modules(project_directory):
    project_directory.write("lib/__init__.py", "")
    project_directory.write("lib/rates.py", "RATE = 3")
    project_directory.write(
        "lib/maths.py", "from .rates import RATE\ndef scale(n): return n * RATE"
    )
    project_directory.write(
        "steps.py",
        """
        def go(ctx, *, n):
            from lib.maths import scale
            ctx.variables["n"] = scale(n)
    """,
    )
    task = {"function": "steps:go", "arguments": {"n": {"expr": "@n + 1"}}}
    assert (await project_directory.run_task("python", task, variables={"n": 1})).variables[
        "n"
    ] == 6


async def test_modules_with_same_name_are_isolated_by_project(project_directory, runtime):
    for name in "ab":
        project_directory.write(f"{name}/helpers.py", f"NAME = '{name}'")
        project_directory.write(
            f"{name}/steps.py", "import helpers\ndef go(c): c.variables['v'] = helpers.NAME"
        )
        project_directory.write(
            f"{name}/main.yaml",
            project_directory.build_package("python", "steps:go", variables={"v": ""}),
        )
    results = await asyncio.gather(
        *(runtime.run(project_directory / name / "main.yaml") for name in "ab")
    )
    assert [result.variables["v"] for result in results] == ["a", "b"]


async def test_timed_out_function_fails_and_never_overlaps_its_retry(runtime):
    steps = []

    def ignore_cancellation(ctx):
        steps.append("in")
        while not ctx.cancelled:
            threading.Event().wait(0.005)
        threading.Event().wait(0.05)
        steps.append("out")

    task = Task(ignore_cancellation, timeout=0.1, retries=1, retry_wait=0)
    result = await runtime.run(Package(name="p", tasks={"it": task}))
    assert (result.error.type, steps) == ("TimeoutError", ["in", "out", "in", "out"])


@pytest.mark.parametrize(
    ("statement", "message"),
    [("sys.exit(3)", "SystemExit: 3"), ("1 / 0", "ZeroDivisionError: division by zero")],
)
@pytest.mark.parametrize("start", ["def go(ctx): ", "async def go(ctx): ", "go = "])
async def test_traceback_contains_only_user_frames(project_directory, start, statement, message):
    project_directory.write("steps.py", f"import sys\n{start}{statement}")
    result = await project_directory.run(
        project_directory.build_package("python", "steps:go", delay_validation=True)
    )
    assert result.error.message == message
    files = [line.split('"')[1] for line in result.error.traceback.splitlines() if "File " in line]
    assert files == [str(project_directory / "steps.py")]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def og(ctx): pass", "unknown function 'go'"),
        ("def go(): pass", "cannot call go(ctx)"),
        ("def go(ctx, *, day): pass", "cannot call go(ctx): missing a required"),
        ("class A:\n def f(self): pass\ngo = A().f", "cannot call f(ctx)"),
        ("def go(ctx) pass", "SyntaxError"),
    ],
)
async def test_validation_reports_invalid_function(project_directory, code, message):
    project_directory.write("steps.py", code)
    assert message in await project_directory.expect_task_failure("python", "steps:go")
    assert not project_directory.started


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def go(ctx, seen): yield", "has a yield"),
        ("def go(ctx, seen): seen.append(1)", "read-only"),
        ("async def go(ctx, seen): raise __import__('asyncio').CancelledError", "was cancelled"),
        ("def go(ctx, seen): next(iter(seen))", "StopIteration"),
    ],
)
async def test_misbehaving_function_fails_its_task(project_directory, code, message):
    project_directory.write("steps.py", code)
    task = {"function": "steps:go", "arguments": {"seen": []}}
    assert message in await project_directory.expect_task_failure("python", task)
