"""Record runs that were killed in mid-commit, as archives in `<version>/killed/`.

Run this script with the interpreter of the release to record, once for each release that changes
a stored format. Each archive is a deployed project with its state file, a run with a commit in
doubt, and a pending notification. `test_killed_runs.py` resumes all of them.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

RECORDING_DIRECTORY = Path("/tmp/packtrain-release")
"""The state file stores absolute paths, so a test must know the prefix to replace."""

ROW_COUNT = 20_000
SCENARIOS = [
    ("sqlite", "before_commit"),
    ("sqlite", "after_commit"),
    ("sqlite", "during_append"),
    ("duckdb", "before_commit"),
    ("duckdb", "after_commit"),
]

PROJECT = """\
name: sales
parameters:
  mail_url: {type: string, sensitive: true, env: MAIL_URL}
connections:
  dw: "DATABASE:///dw.db"
  mail: {url: {expr: "@[$Project::mail_url]"}, tls: none}
notifications:
  on_call: {connection: mail, from: etl@example.com, to: [data@example.com]}
jobs:
  nightly: {package: load, schedules: [{at: "02:30", timezone: UTC}]}
  broken: {package: broken, notify: {failure: on_call}}
"""
LOAD = """\
variables: {commit_count: 0}
tasks:
  load:
    transaction: required
    sequence:
      tasks:
        copy:
          flow:
            orders: {read: {file: orders.csv, columns: {id: int}}}
            save: {write: {connection: dw, table: orders, create: true}}
            log: {write: {file: log.csv, mode: append}}
        count: {after: [copy], set: {commit_count: "@commit_count + 1"}}
  report:
    after: [load]
    sql: {connection: dw, file: report.sql}
"""
FILES = {
    "packages/load.yaml": LOAD,
    "packages/broken.yaml": "tasks: {stop: {fail: the extract is missing}}\n",
    "report.sql": "CREATE TABLE report AS SELECT count(*) AS row_count FROM orders\n",
    "orders.csv": "id\n" + "".join(f"{number}\n" for number in range(1, ROW_COUNT + 1)),
    "log.csv": "id\n0\n",
}

# Runs the command line, and dies at the first commit of a database session.
KILLING_MAIN = """
import os, resource, signal, sys
from packtrain.cli import main
from packtrain_sql.transactions import Transactional

kill_point = sys.argv.pop(1)
commit = Transactional.commit

async def commit_and_die(session):
    if kill_point != "before_commit":
        await commit(session)
    if kill_point != "during_append":
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_003, 50_003))

Transactional.commit = commit_and_die
main()
"""


def record_scenario(database, kill_point, mail_port):
    environment = os.environ | {
        "PACKTRAIN_STATE": "state.db",
        "MAIL_URL": f"smtp://127.0.0.1:{mail_port}",
    }

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=RECORDING_DIRECTORY, env=environment).returncode

    (RECORDING_DIRECTORY / "packages").mkdir(parents=True)
    for name, text in {**FILES, "project.yaml": PROJECT.replace("DATABASE", database)}.items():
        (RECORDING_DIRECTORY / name).write_text(text)
    assert run_python("-m", "packtrain", "deploy", "--offline") == 0
    assert run_python("-m", "packtrain", "run", "catalog:sales", "broken") == 1
    status = run_python("-c", KILLING_MAIN, kill_point, "run", "catalog:sales", "nightly")
    assert -status in (signal.SIGKILL, signal.SIGXFSZ)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def record_all_scenarios():
    output_directory = Path(__file__).with_name(version("packtrain")) / "killed"
    output_directory.mkdir(parents=True)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        for database, kill_point in SCENARIOS:
            record_scenario(database, kill_point, closed_socket.getsockname()[1])
            archive_file = output_directory / f"{database}-{kill_point}.tar.xz"
            with tarfile.open(archive_file, "w:xz") as archive:
                archive.add(RECORDING_DIRECTORY, ".", filter=remove_owner)
            shutil.rmtree(RECORDING_DIRECTORY)


if __name__ == "__main__":
    record_all_scenarios()
