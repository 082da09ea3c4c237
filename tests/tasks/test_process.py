import asyncio
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import DefinitionError, Runtime
from support.project_directory import COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")

PROCESS_TREES = {
    "alone": "echo $$ > pid; exec sleep 60",
    "deaf": "trap '' TERM; echo $$ > pid; while :; do sleep 1; done",
    "deaf grandchild": "sh -c 'trap \"\" TERM; echo $$ > pid; exec sleep 60' & wait",
    "own group": "timeout 60 sh -c 'echo $$ > pid; exec sleep 60' & wait",
    "closed pipes": "exec >&- 2>&-; echo $$ > pid; exec sleep 60",
}


def build_python_command(code):
    return [sys.executable, "-S", "-c", f"import os, sys\n{code}"]


def find_processes_in(project_directory):
    """Return the IDs of the processes whose working directory is `project_directory`."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            pids += [int(process.name)] * ((process / "cwd").readlink() == project_directory.path)
        except OSError:
            continue
    return pids


@pytest.fixture(autouse=True)
def _kill_leftover_processes(project_directory):
    yield
    for pid in find_processes_in(project_directory):
        os.kill(pid, signal.SIGKILL)


async def test_arguments_are_not_interpreted_by_shell(project_directory):
    await project_directory.run_task("process", ["printf", "%s\\n", "$HOME; *", "a  b", "", 7])
    assert project_directory.log == ["$HOME; *", "a  b", "7"]


async def test_process_uses_stdin_env_cwd_and_captures_output(project_directory):
    project_directory.write("sub/x", "")
    project_directory.write("go.sh", '#!/bin/sh\ncat; ls; echo "$DAY" >&2; exit 3').chmod(0o755)
    task = {
        "command": "./go.sh",
        "cwd": "sub",
        "env": {"DAY": 5},
        "stdin": "ž\n",
        "success_codes": 3,
    }
    task |= {"stdout": "out", "stderr": "err", "exit_code": "code"}
    result = await project_directory.run_task(
        "process", task, variables={"out": "", "err": 0, "code": 0}
    )
    assert result.variables == {"out": "ž\nx", "err": 5, "code": 3}
    assert not project_directory.log


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (["sh", "-c", "echo why >&2; echo other; exit 4"], "sh exited with status 4: why"),
        ({"command": ["sh", "-c", "echo why >&2; exit 4"], "stderr": "text"}, "status 4: why"),
        (["sh", "-c", "kill -9 $$"], "was killed by SIGKILL"),
        (["plain.sh"], "write ./plain.sh"),
        (["./plain.sh"], "chmod +x"),
        (["./windows.sh"], "Windows line ends"),
        (["./none.sh"], "does not exist; if an earlier task"),
        (["echo", "a\0b"], "null byte"),
        ({"command": "true", "cwd": "none"}, "none does not exist"),
        ({"command": "true", "stdout": "txet"}, "did you mean 'text'"),
        ({"command": ["cat", "/dev/zero"], "stdout": "text"}, "over 64 MB"),
    ],
)
async def test_process_failure_reports_cause(project_directory, task, message):
    project_directory.write("plain.sh", "true")
    project_directory.write("windows.sh", b"#!/bin/sh\r\ntrue\r\n").chmod(0o755)
    assert message in await project_directory.expect_task_failure(
        "process", task, variables={"text": ""}
    )
    assert not find_processes_in(project_directory)


async def test_command_string_is_not_split(project_directory):
    with pytest.raises(DefinitionError, match="write it as a list"):
        await project_directory.run_task("process", "echo hello")


async def test_undecodable_output_is_escaped(project_directory):
    await project_directory.run_task("process", ["printf", r"a\377b\0c\r\nd\re\303"])
    assert project_directory.log == [r"a\xffb\x00c", "d", r"e\xc3"]
    task = {"command": ["printf", r"\351"], "stdout": "text"}
    result = await project_directory.run_task("process", task, variables={"text": ""})
    assert (result.variables["text"], "name its 'encoding'" in project_directory.log[0]) == (
        r"\xe9",
        True,
    )
    result = await project_directory.run_task(
        "process", task | {"encoding": "cp1252"}, variables={"text": ""}
    )
    assert result.variables["text"] == "é"


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("až€"), st.integers(1, 100_000)), max_size=4))
async def test_lines_of_any_length_are_logged_completely(project_directory, lines):
    text = "\n".join(letter * count for letter, count in lines)
    project_directory.write("text", text)
    await project_directory.run_task("process", ["cat", "text"])
    assert "".join(project_directory.log) == text.replace("\n", "")


async def test_full_pipes_do_not_deadlock(project_directory):
    code = "for n in range(5000): os.write(1, b'%040d\\n' % n); os.write(2, b'%040d\\n' % n)"
    await project_directory.run_task(
        "process", {"command": build_python_command(code), "stdin": "x" * 300_000}
    )
    for stream in ("stdout", "stderr"):
        logged = [
            e for e in project_directory.events if e.event == "log" and e.fields["stream"] == stream
        ]
        assert [int(event.message) for event in logged] == list(range(5000))


async def test_unterminated_line_uses_bounded_memory(project_directory):
    command = build_python_command("for _ in range(200): os.write(1, b'x' * 1_000_000)")
    file = project_directory.write("main.yaml", project_directory.build_package("process", command))
    async with Runtime() as runtime:
        tracemalloc.start()
        try:
            result = await runtime.run(file)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (result.status, peak < 40_000_000) == ("succeeded", True)


async def test_long_line_is_not_split_inside_secret(project_directory):
    code = "print('x' * 31_003 + os.environ['KEY'] * 9000)"
    await project_directory.expect_success(
        f"""
        parameters: {{key: {{type: string, sensitive: true}}}}
        tasks:
          it: {{process: {{command: {json.dumps(build_python_command(code))}, env: {{KEY: {{expr: "@key"}}}}}}}}
        """,
        parameters={"key": "hunter2"},
    )
    assert set("".join(project_directory.log)) == {"x", "*"}


@pytest.mark.parametrize("process_tree", PROCESS_TREES)
async def test_cancel_terminates_all_descendants(project_directory, process_tree):
    package = project_directory.build_package(
        "process", {"command": ["sh", "-c", PROCESS_TREES[process_tree]], "grace": 0.05}
    )
    await project_directory.cancel(
        package, lambda _: project_directory.wait_until((project_directory / "pid").exists)
    )
    assert not find_processes_in(project_directory)


async def test_timeout_sends_sigterm_first(project_directory):
    command = ["sh", "-c", "trap 'echo last words; exit' TERM; sleep 60 & wait"]
    assert "timed out" in await project_directory.expect_task_failure(
        "process", command, timeout=0.3
    )
    assert (project_directory.log, find_processes_in(project_directory)) == (["last words"], [])


async def test_cancel_during_startup_leaves_no_process(project_directory):
    async def wait_iterations(iteration_count, run):
        async for event in run.events():
            if event.event == "task_started":
                break
        for _ in range(iteration_count):
            await asyncio.sleep(0.00001)

    for iteration_count in range(12):
        await project_directory.cancel(
            project_directory.build_package("process", ["sleep", "60"]),
            partial(wait_iterations, iteration_count),
        )
        assert not find_processes_in(project_directory)


async def test_killing_packtrain_leaves_nothing_running(project_directory):
    script = f"({PROCESS_TREES['deaf']}) & {PROCESS_TREES['own group'].replace('pid', 'inner')}"
    project_directory.write(
        "main.yaml", project_directory.build_package("process", ["sh", "-c", script])
    )
    with subprocess.Popen([*COMMAND, "run", project_directory / "main.yaml"]) as packtrain:
        await project_directory.wait_until((project_directory / "inner").exists)
        packtrain.kill()
    await project_directory.wait_until(lambda: not find_processes_in(project_directory))


async def test_watchdog_kills_program_before_its_pid_is_registered(project_directory):
    code = f"""
import os, subprocess
from packtrain import system
with system.start_watchdog() as watchdog:
    env = os.environ | watchdog.environment
    subprocess.Popen(["sleep", "60"], cwd={str(project_directory.path)!r}, env=env, start_new_session=True)
    os.kill(os.getpid(), 9)
"""
    parent = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    assert await parent.wait() == -signal.SIGKILL
    await project_directory.wait_until(lambda: not find_processes_in(project_directory))


async def test_descendants_survive_only_if_detached_or_redirected_on_success(project_directory):
    await project_directory.expect_success("""
        tasks:
          holds: {process: [sh, -c, "(sleep 0.05; echo late; sleep 60) & echo early"]}
          fails: {process: [sh, -c, "sleep 60 > /dev/null 2>&1 & exit 1"], allow_failure: true}
          redirects: {process: [sh, -c, "sleep 60 > /dev/null 2>&1 & echo $! > one"]}
          detaches: {process: [sh, -c, "setsid sleep 60 & echo $! > two"]}
    """)
    assert project_directory.log[:2] == ["early", "late"]
    assert "stopping what the program left running" in project_directory.log[2]
    assert set(find_processes_in(project_directory)) == {
        int(project_directory.read("one")),
        int(project_directory.read("two")),
    }
