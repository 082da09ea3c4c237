"""Writes what this version stores into a directory here, named by the version.

Run it once for a release that changes a format. `test_releases.py` opens every such directory.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

FILES = {
    "project.yaml": """\
name: kept
main: nightly
connections: {dw: "sqlite:///dw.db"}
jobs:
  nightly: {package: load, schedules: [{at: "02:30", timezone: UTC}]}
""",
    "packages/load.yaml": """\
parameters:
  day: {type: date, required: true}
  key: {type: string, sensitive: true, required: true}
variables:
  rows: {type: object}
  total: {type: decimal}
checkpoint: {usage: if_exists, file: load.checkpoint}
tasks:
  prepare:
    sql:
      connection: dw
      query: CREATE TABLE seen (n INT); CREATE TABLE shut (n INT); INSERT INTO shut VALUES (2); SELECT 1 AS n UNION SELECT 2 UNION SELECT 3
      rows: rows
  each:
    after: [prepare]
    foreach:
      rows: rows
      as: [n]
      tasks:
        add: {set: {total: "@total + @n * 0.5"}}
        call: {after: [add], package: {name: locked, password: {expr: "@key"}}}
""",
    "packages/locked.yaml": """\
tasks:
  say: {log: {expr: '"item " + (DT_WSTR, 9)@n'}}
  write:
    after: [say]
    sql:
      connection: dw
      query: INSERT INTO seen SELECT :n WHERE :n NOT IN shut; SELECT n FROM seen WHERE n = :n
      parameters: {n: {expr: "@n"}}
      into: {n: n}
""",
}
PASSWORD = "kept for tests"
KEPT = [*FILES, "dw.db", "load.checkpoint", "state.db", "state.db-key"]


def record(directory):
    def run_packtrain(*arguments, status=0, **options):
        command = [sys.executable, "-m", "packtrain", *arguments]
        environment = os.environ | {"PACKTRAIN_STATE": "state.db"}
        done = subprocess.run(command, cwd=directory, env=environment, text=True, **options)
        assert done.returncode == status

    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    run_packtrain("protect", "packages/locked.yaml", input=PASSWORD)
    run_packtrain("deploy")
    run_packtrain("run", "-p", "day=2027-01-31", "-p", f"key={PASSWORD}", status=1)
    with closing(sqlite3.connect(directory / "state.db")) as state:
        state.execute("VACUUM")


if __name__ == "__main__":
    target = Path(__file__).with_name(version("packtrain"))
    (target / "packages").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        for name in KEPT:
            shutil.copyfile(Path(scratch, name), target / name)
