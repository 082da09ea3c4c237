"""The command line, run in a subprocess."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from support.project_directory import COMMAND

FAILS_UNTIL_FIXED = """
    parameters: {day: monday}
    checkpoint: {file: load.checkpoint}
    tasks:
      greet: {process: [printf, 'hello \\033]0;title\\007 [bold]\\n']}
      check: {after: [greet], process: [sh, -c, "test -e fixed || { echo not fixed >&2; exit 4; }"]}
      last: {after: [check], wait: 0}
"""
LONG_RUNNING = (
    "tasks: {first: {wait: 0}, slow: {after: [first], process: [sh, -c, 'echo ready; sleep 999']}}"
)


def test_init_creates_runnable_project_and_never_overwrites(project_directory):
    assert project_directory.run_cli("init", "demo").returncode == 0
    assert project_directory.run_cli("validate", "demo").stdout == "valid\n"
    run = project_directory.run_cli("run", "demo")
    assert (run.returncode, "source 3" in run.stdout) == (0, True)
    assert project_directory.read("demo/out/sales.csv").split() == [
        "product,sales",
        "coffee,8.25",
        "tea,21",
    ]
    second_init = project_directory.run_cli("init", "demo")
    assert (second_init.returncode, "exists already" in second_init.stderr) == (2, True)


def test_failed_run_prints_cause_and_resume_command(project_directory):
    project_directory.write("my project/load.yaml", FAILS_UNTIL_FIXED)
    failed = project_directory.run_cli("run", "my project/load.yaml", "-p", "day=tuesday")
    *_, task, cause, resume = failed.stdout.splitlines()
    assert (failed.returncode, task) == (1, "Failed: load/check")
    assert cause == "Cause: sh exited with status 4: not fixed"
    assert "hello \\x1b]0;title\\x07 [bold]" in failed.stdout
    assert (
        "day = tuesday"
        in project_directory.run_cli("checkpoint", "my project/load.checkpoint").stdout
    )
    assert "✗ check" in project_directory.run_cli("show", "my project").stdout
    project_directory.write("my project/fixed", "")
    resumed = project_directory.run_cli(*shlex.split(resume.removeprefix("Resume: packtrain ")))
    assert (resumed.returncode, "load/greet: restored" in resumed.stdout) == (0, True)

    (run,) = json.loads(project_directory.run_cli("runs", "my project", "--json").stdout)
    assert (run["status"], run["attempt"]) == ("succeeded", 2)
    state = ["--state", "my project/.packtrain/state.db"]
    details = json.loads(project_directory.run_cli("show", run["id"][:6], "--json", *state).stdout)
    assert [task["status"] for task in details["tasks"]] == ["restored", "succeeded", "succeeded"]
    lines = project_directory.run_cli(
        "logs", "--task", "check", "--level", "info", *state
    ).stdout.splitlines()
    assert [line[9:] for line in lines] == ["load/check: not fixed"]


def test_retried_tasks_are_counted_and_rendered_once(project_directory):
    package = """
        retries: 1
        tasks:
          last: {after: bad, wait: 0}
          good: {wait: 0}
          bad: {after: good, process: ["false"]}
    """
    run = project_directory.run_cli("run", project_directory.write("p.yaml", package))
    assert "(tasks: 1 succeeded, 1 failed, 1 not run)" in run.stdout
    assert re.findall(r"  (\S \w+)", project_directory.run_cli("show").stdout) == [
        "✓ good",
        "✗ bad",
        "· last",
    ]


def test_json_output_has_one_event_per_line(project_directory):
    events = list(
        map(
            json.loads,
            project_directory.run_cli(
                "run", project_directory.write("p.yaml", FAILS_UNTIL_FIXED), "--json"
            ).stdout.splitlines(),
        )
    )
    assert all({"event", "time", "run", "path"} <= event.keys() for event in events)
    assert (events[0]["event"], events[-1]["error"]["path"]) == ("run_started", "p/check")


@pytest.mark.parametrize(
    ("arguments", "code", "expected_text"),
    [
        ("run lod.yaml", 2, "did you mean 'load.yaml'?"),
        ("run bad.yaml", 2, "error: bad.yaml:1: taks: unknown key 'taks'; did you mean 'tasks'?"),
        ("run load.yaml -p day", 2, "NAME=VALUE"),
        ("run", 2, "has no project.yaml"),
        ("rnu", 2, "did you mean 'run'?"),
        ("resume", 2, "nothing has run here"),
        ("validate late.yaml", 1, "error: late.yaml:1: late/t: the program 'nope'"),
    ],
)
def test_invalid_input_prints_message_without_traceback(
    project_directory, arguments, code, expected_text
):
    project_directory.write("load.yaml", FAILS_UNTIL_FIXED)
    project_directory.write("bad.yaml", "taks: {}")
    project_directory.write("late.yaml", "tasks: {t: {process: [nope]}}")
    process = project_directory.run_cli(*arguments.split())
    assert (process.returncode, expected_text in process.stdout + process.stderr) == (code, True), (
        process
    )
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("stop_method", [signal.SIGINT, signal.SIGTERM, "cancel"])
def test_run_is_cancelled_while_logs_are_followed(project_directory, stop_method):
    command = [*COMMAND, "run", project_directory.write("p.yaml", LONG_RUNNING)]
    popen_options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "text": True,
        "cwd": project_directory.path,
    }
    with subprocess.Popen(command, **popen_options) as run:
        next(line for line in run.stdout if "ready" in line)
        with subprocess.Popen([*COMMAND, "logs", "--follow"], **popen_options) as follower:
            run_id = follower.stdout.readline().split()[3]
            if stop_method == "cancel":
                assert project_directory.run_cli("cancel", run_id).stdout.endswith("cancelled\n")
            else:
                run.send_signal(stop_method)
            assert "p/slow: cancelled" in follower.stdout.read()
        assert f"Resume: packtrain resume {run_id}" in run.stdout.read()
    assert run.returncode == 3


@pytest.mark.parametrize(
    "code",
    [
        "def f(ctx): raise KeyboardInterrupt",
        "async def f(ctx): raise KeyboardInterrupt",
        "raise KeyboardInterrupt",
    ],
)
def test_keyboard_interrupt_raised_by_task_fails_the_task(project_directory, code):
    project_directory.write("steps.py", code)
    run = project_directory.run_cli(
        "run", project_directory.write("p.yaml", "tasks: {t: {python: 'steps:f'}}")
    )
    assert (run.returncode, "Failed: p/t" in run.stdout, run.stderr) == (1, True, "")


@pytest.mark.parametrize(
    ("trigger_path", "code", "expected_text"),
    [
        ("pydantic", 3, "cancelled; nothing was started\n"),
        ("p.yaml", 3, "cancelled; no run was under way\n"),
        ("at exit", 0, ""),
    ],
)
def test_sigint_outside_a_run_exits_without_traceback(
    project_directory, trigger_path, code, expected_text
):
    script = f"""
        import atexit, os, signal, sys
        from packtrain.cli import main

        def send_sigint(event, details):
            if event == "open" and "{trigger_path}" in str(details[0]):
                os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(send_sigint)
        atexit.register(send_sigint, "open", ["at exit"])
        main()
    """
    package = project_directory.write("p.yaml", "tasks: {t: {wait: 0}}")
    command = [sys.executable, project_directory.write("interrupt.py", script), "run", package]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (code, expected_text)


def test_closed_stdout_does_not_stop_the_run(project_directory):
    file = project_directory.write(
        "p.yaml", "tasks: {a: {process: [seq, 9999]}, b: {after: a, process: [touch, done]}}"
    )
    with subprocess.Popen([*COMMAND, "run", file], stdout=subprocess.PIPE) as run:
        run.stdout.close()
    assert (run.returncode, (project_directory / "done").exists()) == (0, True)


def test_terminal_output_is_a_tree_with_timings_and_row_counts(project_directory):
    project_directory.run_cli("init", ".")
    controller_descriptor, terminal_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen(
        [*COMMAND, "run"], cwd=project_directory.path, stdout=terminal_descriptor, env=environment
    ):
        os.close(terminal_descriptor)
        screen = b""
        with open(controller_descriptor, "rb", buffering=0) as terminal, suppress(OSError):  # noqa: PTH123
            while data := terminal.read(4096):
                screen += data
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.decode())
    assert re.search(r"\n  ✓ copy  [\d.]+m?s  source 3, priced 3, save 3", text)
    assert "\n    ✓ export" in text


def test_graph_escapes_task_names_in_mermaid(project_directory):
    package = """
        tasks:
          'a "<b>"': {package: child}
          loop:
            after: [{task: 'a "<b>"', outcome: failure, when: "1 > 0"}]
            foreach: {items: [1], tasks: {end: {wait: 0}}}
    """
    assert project_directory.run_cli(
        "graph", project_directory.write("p.yaml", package)
    ).stdout.splitlines() == [
        "flowchart TD",
        '  t1[["a #34;#60;b#62;#34; (package child)"]]',
        '  subgraph t2["loop (foreach)"]',
        '    t3["end (wait)"]',
        "  end",
        '  t1 -->|"failure, 1 #62; 0"| t2',
    ]


def test_plugins_command_loads_every_shipped_plugin(project_directory):
    plugins = json.loads(project_directory.run_cli("plugins", "--json").stdout)
    assert [plugin for plugin in plugins if plugin["error"] or not plugin["summary"]] == []
    assert {"python", "process", "set", "wait", "sql", "flow"} <= {
        plugin["name"] for plugin in plugins
    }
