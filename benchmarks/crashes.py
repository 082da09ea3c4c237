"""Kill random packages with SIGKILL, resume them, and check that nothing is lost or repeated.

python benchmarks/crashes.py --kills 500
"""

import argparse
import json
import os
import random
import re
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from threading import Timer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.databases import Database, postgres_server
from support.processes import wait_until, with_in
from support.project_directory import COMMAND

STEPS = """
import time

def witness(ctx):
    with ctx.locate("executions.log").open("a") as log:
        log.write(ctx.path + "\\n")

def count(ctx, amount, flaky):
    witness(ctx)
    ctx.variables.update("total", lambda total: total + amount)
    path = ctx.path
    ctx.variables.update("visited", lambda paths: [*paths, path])
    time.sleep(amount / 1000)
    if flaky and ctx.attempt == 1:
        raise RuntimeError("first attempt")

async def append(ctx, with_row):
    witness(ctx)
    (await ctx.stage_file("lines.txt", append=True)).write_text(ctx.path + "\\n")
    ctx.variables.update("total", lambda total: total + 1)
    if with_row:
        async with ctx.connection("dw") as session:
            await session.execute("INSERT INTO facts VALUES (?)", [ctx.path])
"""
HERE = {"expr": "@[System::TaskPath]"}


class Generator:
    """Writes a random project. The name of a task that owns a transaction starts with `tx`."""

    def __init__(self, rng):
        self.rng, self.packages = rng, {}

    def generate_project(self):
        create = {"sql": {"connection": "dw", "query": "CREATE TABLE facts (path TEXT)"}}
        body = {"after": ["create"], "sequence": {"tasks": self.generate_tasks(3, False)}}
        variables = {"total": 0, "visited": []}
        self.packages["main"] = {"variables": variables, "tasks": {"create": create, "body": body}}
        return self.packages

    def generate_tasks(self, depth, in_transaction):
        tasks = {}
        for number in range(self.rng.randint(2, 4 if depth == 3 else 3)):
            is_container = depth and self.rng.random() < 0.25 * depth + 0.1
            owns = is_container and not in_transaction and self.rng.random() < 0.3
            inside = in_transaction or owns
            task = (
                self.generate_container(depth - 1, inside)
                if is_container
                else self.generate_leaf(inside)
            )
            task["after"] = [name for name in tasks if self.rng.random() < 0.5]
            if owns:
                task["transaction"] = "required"
            tasks[f"tx{number}" if owns else f"t{number}"] = task
        return tasks

    def generate_container(self, depth, in_transaction):
        tasks = self.generate_tasks(depth, in_transaction)
        kind = self.rng.choice(["sequence", "foreach", "into", "for", "coroutine", "process"])
        if kind == "sequence":
            return {"sequence": {"tasks": tasks}}
        if kind == "foreach":
            parallel = self.rng.random() < 0.5
            return {"foreach": {"items": [1, 2], "parallel": parallel, "tasks": tasks}}
        if kind == "into":
            tasks["use"] = {"after": ["alter", *tasks], "set": {"total": "@total + @v"}}
            tasks["alter"] = {"set": {"v": "@v * 100"}}
            loop = {"items": [1, 2], "into": {"v": 0}, "tasks": tasks}
            return {"variables": {"v": 0}, "foreach": loop}
        if kind == "for":
            loop = {"init": "@i = 0", "while": "@i < 2", "step": "@i = @i + 1", "tasks": tasks}
            return {"variables": {"i": 0}, "for": loop}
        self.packages[name := f"child{len(self.packages)}"] = {"tasks": tasks}
        return {"package": {"name": name, "executor": kind}}

    def generate_leaf(self, in_transaction):
        amount = self.rng.randint(1, 9)
        kind = self.rng.choices(["sql", "set", "count", "append", "flow"], [8, 4, 6, 6, 1])[0]
        if kind == "sql":
            query = "INSERT INTO facts VALUES (?)"
            return {"sql": {"connection": "dw", "query": query, "parameters": [HERE]}}
        if kind == "set":
            return {"set": {"total": f"@total + {amount}"}}
        if kind == "count":
            arguments = {"amount": amount, "flaky": not in_transaction and amount > 7}
            task = {"python": {"function": "steps:count", "arguments": arguments}}
            return task | {"retries": 1} if arguments["flaky"] else task
        if kind == "append":
            return {"python": {"function": "steps:append", "arguments": {"with_row": amount > 4}}}
        steps = {
            "source": {"read": {"file": "one.csv"}},
            "named": {"derive": {"path": "@[System::TaskPath]"}},
            "row": {"write": {"connection": "dw", "table": "facts", "columns": ["path"]}},
            "line": {
                "input": "named",
                "write": {"file": "rows.csv", "mode": "append", "columns": ["path"]},
            },
        }
        return {"delay_validation": True, "flow": steps}


class Trial:
    """One copy of a project, with a database of its own."""

    def __init__(self, directory, packages, postgres, retain):
        self.directory = directory
        self.database = self._new_database(postgres)
        self.marker = f"crash-trial-{os.urandom(6).hex()}"
        self.finished, self.executions = set(), Counter()
        project = {
            "main": "main",
            "connections": {"dw": {"url": self.database.url, "retain": retain}},
        }
        (directory / "packages").mkdir(parents=True)
        (directory / "project.yaml").write_text(json.dumps(project))
        (directory / "steps.py").write_text(STEPS)
        (directory / "one.csv").write_text("n\n1\n")
        for name, package in packages.items():
            (directory / "packages" / f"{name}.yaml").write_text(json.dumps(package, indent=1))

    def _new_database(self, postgres):
        if postgres:
            name = postgres.create_database()
            return Database("postgresql", postgres.get_url(name), lambda: postgres.connect(name))
        return Database(
            "sqlite", "sqlite:///dw.db", lambda: sqlite3.connect(self.directory / "dw.db")
        )

    def run_attempt(self, command, kill_after=None):
        """Return the exit code and output. `kill_after` is an event count and a delay."""
        environment = os.environ | {"CRASH_TRIAL": self.marker}
        arguments = [*COMMAND, command, "--json"]
        with Popen(
            arguments, cwd=self.directory, env=environment, stdout=PIPE, stderr=STDOUT
        ) as run:
            lines, events, delay = [], *(kill_after or (None, 0))
            killer = Timer(delay, run.kill)
            if events == 0:
                killer.start()
            for line in run.stdout:
                lines.append(line.decode())
                if len(lines) == events:
                    killer.start()
            killer.cancel()
        wait_until(lambda: not with_in("environ", self.marker))
        self._check_nothing_repeated([line for line in lines if line.endswith("}\n")])
        return run.returncode, lines

    def _check_nothing_repeated(self, lines):
        executions = Counter(self._read_lines("executions.log"))
        events = list(map(json.loads, lines))
        again = {event["path"] for event in events if event["event"] == "task_started"}
        again |= set(executions - self.executions)
        assert not again & self.finished, f"finished tasks ran again: {again & self.finished}"
        self.executions = executions
        ended = {
            event["path"]
            for event in events
            if event["event"] == "task_finished" and event["status"] in ("succeeded", "restored")
        }
        # Work inside a transaction is finished only when its owner is.
        owners = {path: re.match(r".*?/tx\d+|.*", path)[0] for path in ended}
        self.finished |= {path for path, owner in owners.items() if owner in ended}

    def _read_lines(self, name):
        file = self.directory / name
        return file.read_text().splitlines() if file.exists() else []

    def get_status(self):
        with Popen(
            [*COMMAND, "runs", "--json"], cwd=self.directory, stdout=PIPE, stderr=PIPE
        ) as runs:
            found = json.loads(runs.communicate()[0] or "[]")
        assert len(found) <= 1
        return found[0]["status"] if found else None

    def get_outcome(self):
        (finished,) = Database("sqlite", "", self._open_state).run_sql(
            "SELECT body FROM journal WHERE event = 'run_finished' ORDER BY id DESC LIMIT 1"
        )
        variables = json.loads(finished[0])["variables"]
        return {
            "rows": sorted(path for (path,) in self.database.run_sql("SELECT path FROM facts")),
            "lines": sorted(self._read_lines("lines.txt") + self._read_lines("rows.csv")),
            "total": variables["total"],
            "visited": sorted(variables["visited"]),
            "leftovers": sorted(path.name for path in self.directory.glob(".*.tmp*")),
        }

    def _open_state(self):
        return sqlite3.connect(self.directory / ".packtrain/state.db")


def run_trial(seed, scratch, postgres, most_kills):
    """Return the number of kills during the trial."""
    rng = random.Random(seed)
    packages = Generator(rng).generate_project()
    retain = rng.random() < 0.3
    baseline, interrupted = (
        Trial(scratch / f"{seed}-{item}", packages, postgres, retain) for item in "ab"
    )
    code, lines = baseline.run_attempt("run")
    assert code == 0, "".join(lines[-5:])
    kills, command = 0, "run"
    while True:
        kill_point = rng.randint(1, max(2, len(lines) // 6)), rng.uniform(0, 0.02)
        if rng.random() < 0.1:
            kill_point = 0, rng.uniform(0.1, 0.6)  # while it starts up, or settles the last crash
        code, printed = interrupted.run_attempt(command, kill_point if kills < most_kills else None)
        assert code in (0, -9), "".join(printed[-5:])
        kills += code == -9
        if code == 0 or (status := interrupted.get_status()) == "succeeded":
            break
        assert status in (None, "interrupted"), status
        command = "resume" if status else "run"
    expected, found = baseline.get_outcome(), interrupted.get_outcome()
    assert found == expected, {
        key: (found[key], expected[key]) for key in found if found[key] != expected[key]
    }
    assert len(set(found["rows"])) == len(found["rows"])
    return kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--database", choices=["sqlite", "postgresql", "both"], default="both")
    arguments = parser.parse_args()
    kills, seed, began = 0, arguments.seed, time.monotonic()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = arguments.database != "sqlite" and stack.enter_context(postgres_server())
        while kills < arguments.kills:
            postgres = server if arguments.database != "both" or seed % 2 else None
            print(f"seed {seed} on {'PostgreSQL' if postgres else 'SQLite'}: ", end="", flush=True)
            kills += (more := run_trial(seed, scratch, postgres, min(15, arguments.kills - kills)))
            print(f"{more} kills")
            seed += 1
    print(
        f"{kills} kills of {seed - arguments.seed} projects in {time.monotonic() - began:.0f}s: "
        "nothing lost, nothing repeated, no process left"
    )


if __name__ == "__main__":
    main()
