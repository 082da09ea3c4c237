"""`packtrain run` masks what Python tasks print."""

import json
import os
import pty
import subprocess
from contextlib import suppress

from support.project_directory import COMMAND

TOKEN = "tok-q7w8e9r0t1y2"
PARAMETERS = f"parameters: {{token: {{default: {TOKEN}, sensitive: true}}}}\n"
PRINTING_TASK = """
    import logging, sys

    def print_token(ctx):
        token = ctx.parameters["token"]
        print("stdout", token)
        print("stderr", token, file=sys.stderr)
        sys.stdout.writelines(["split ", *token, "\\n"])
        sys.stdout.flush()
        sys.stdout.buffer.write(b"binary \\xc3\\xa9 " + token.encode() + b"\\n")
        logging.getLogger("library").warning("default handler %s", token)
        logging.basicConfig(format="%(message)s")
        logging.warning("configured handler %s", token)
        print("unterminated", token, end="", file=sys.stderr)
"""


def test_cli_masks_the_output_of_a_python_task(project_directory):
    project_directory.write("steps.py", PRINTING_TASK)
    project_directory.write("main.yaml", PARAMETERS + "tasks: {t: {python: 'steps:print_token'}}")
    process = project_directory.run_cli("run", "main.yaml")
    assert process.returncode == 0
    assert {"stdout ***", "split ***", "binary é ***"} <= set(process.stdout.splitlines())
    assert {"stderr ***", "default handler ***", "configured handler ***"} <= set(
        process.stderr.splitlines()
    )
    assert process.stderr.endswith("unterminated ***")
    assert TOKEN not in process.stdout + process.stderr


def test_cli_masks_the_output_of_a_python_task_in_a_terminal(project_directory):
    project_directory.write("steps.py", PRINTING_TASK)
    project_directory.write("main.yaml", PARAMETERS + "tasks: {t: {python: 'steps:print_token'}}")
    controller, terminal = pty.openpty()
    options = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    output = b""
    with subprocess.Popen(
        [*COMMAND, "run", "main.yaml"], cwd=project_directory.path, **options
    ) as process:
        os.close(terminal)
        with suppress(OSError):  # EIO marks the end of a terminal's output
            while chunk := os.read(controller, 4096):
                output += chunk
    os.close(controller)
    assert process.returncode == 0
    for source_name in (b"stdout", b"stderr", b"split", b"configured handler"):
        assert source_name + b" ***" in output
    assert TOKEN.encode() not in output


def test_cli_json_is_not_corrupted_by_a_secret_that_matches_its_syntax(project_directory):
    project_directory.write(
        "main.yaml", PARAMETERS.replace(TOKEN, "':'") + "tasks: {t: {log: 'a:b'}}"
    )
    events = map(
        json.loads, project_directory.run_cli("run", "main.yaml", "--json").stdout.splitlines()
    )
    assert [event["message"] for event in events if event["event"] == "log"] == ["a***b"]
