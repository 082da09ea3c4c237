"""Random projects that combine every kind of participant in a commit."""

import json
import random
from itertools import count

SCHEMA = {
    "facts": "id TEXT, note TEXT",
    "upserted": "id TEXT, note TEXT",
    "dimension": "id TEXT, note TEXT, valid_from DATE, valid_to DATE",
    "totals": "task_count INT",
}
DESTINATIONS = {
    "table": {"write": {"connection": "dw", "table": "facts"}},
    "upsert": {"write": {"connection": "dw", "table": "upserted", "mode": "upsert", "keys": "id"}},
    "dimension": {
        "dimension": {
            "connection": "dw",
            "table": "dimension",
            "keys": "id",
            "type2": "note",
            "from": "valid_from",
            "to": "valid_to",
            "effective": '(DT_DBDATE)"2027-01-01"',
        }
    },
    "text": {"write": {"file": "out/log.csv", "mode": "append"}},
    "json": {"write": {"file": "out/log.jsonl", "mode": "append"}},
    "workbook": {"write": {"file": "out/log.xlsx", "mode": "append"}},
}
DESTINATION_WEIGHTS = {"table": 5, "upsert": 1, "dimension": 1, "text": 6, "json": 1, "workbook": 2}


class ProjectGenerator:
    """The same `seed` always gives the same project."""

    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._numbers = count(1)
        self._packages = {}
        self._files = {}

    def write_project(self, directory, remote_directory, url):
        """`remote_directory` is on another file system.

        The row in `totals` makes any later firing a no-op, as an empty inbox would. A new run that
        starts instead of a resume would repeat the rows.
        """
        self._remote_directory = remote_directory
        count_totals = {"query": "SELECT count(*) AS n FROM totals", "into": {"finished": "n"}}
        self._packages["load"] = {
            "variables": {"finished": 0, "task_count": 0},
            "tasks": {
                "check": {"sql": {"connection": "dw", **count_totals}},
                "body": {
                    "after": [{"task": "check", "when": "@finished == 0"}],
                    "delay_validation": True,
                    "sequence": {"tasks": self._generate_tasks(depth=0)},
                },
                "finish": {
                    "after": ["body"],
                    **_create_insert("totals VALUES (?)", {"expr": "@task_count"}),
                },
            },
        }
        job = {"package": "load", "schedules": [{"at": "10:00", "timezone": "UTC"}]}
        project = {"name": "model", "connections": {"dw": url}, "jobs": {"nightly": job}}
        self._files["project.yaml"] = json.dumps(project)
        for name, package in self._packages.items():
            self._files[f"packages/{name}.yaml"] = json.dumps(package)
        for name, text in self._files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)

    def _generate_tasks(self, depth):
        tasks = {}
        for _ in range(self._rng.randint(2, 4 - depth)):
            name = f"t{next(self._numbers)}"
            task = self._generate_task(name, depth)
            if tasks and self._rng.random() < 0.4:
                outcome = self._rng.choice(("success", "completion"))
                task["after"] = [{"task": self._rng.choice(list(tasks)), "outcome": outcome}]
            tasks[name] = task
        return tasks

    def _generate_task(self, name, depth):
        kinds = ["flow", "flow", "flow", "files", "files", "sql", "set"]
        if depth < 2:
            kinds += ["sequence", "child"]
        match self._rng.choice(kinds):
            case "flow":
                task = self._generate_flow(self._add_input(f"in/{name}.csv"))
                task["flow"]["copy"] = {"write": f"out/{name}.csv"}
            case "files":
                task = self._generate_file_loop(name)
            case "sql":
                task = _create_insert("facts VALUES (?, 'sql')", name)
            case "set":
                return {"set": {"task_count": "@task_count + 1"}}
            case "sequence":
                task = {"sequence": {"tasks": self._generate_tasks(depth + 1)}}
            case "child":
                self._packages[name] = {"tasks": self._generate_tasks(depth + 1)}
                task = {"package": name}
        if self._rng.random() < 0.35:
            task["transaction"] = "required"
        return task

    def _add_input(self, path):
        prefix = path.removesuffix(".csv").replace("/", "-")
        rows = [f"{prefix}-{index},some text\n" for index in range(self._rng.randint(3, 8))]
        self._files[path] = "id,note\n" + "".join(rows)
        return path

    def _generate_flow(self, file):
        steps = {"source": {"read": {"file": file}}}
        names = self._rng.choices(list(DESTINATION_WEIGHTS), DESTINATION_WEIGHTS.values(), k=3)
        for name in dict.fromkeys(names[: self._rng.randint(1, 3)]):
            steps[name] = DESTINATIONS[name]
        return {"flow": steps}

    def _generate_file_loop(self, name):
        """Load a directory of files, and archive or delete them one by one or all together."""
        directory = f"in/{name}"
        for index in range(self._rng.randint(1, 3)):
            self._add_input(f"{directory}/{index}.csv")
        loop = {
            "files": f"{directory}/*.csv",
            "parallel": self._rng.random() < 0.5,
            "tasks": {"load": self._generate_flow({"expr": "@item"})},
        }
        tasks = {"each": {"foreach": loop}}
        if self._rng.random() < 0.5:
            loop["tasks"]["archive"] = self._generate_archive(name, {"expr": "@item"}, "load")
        else:
            source = self._rng.choice((f"{directory}/*.csv", directory))
            edge = {"task": "each", "outcome": self._rng.choice(("success", "completion"))}
            tasks["archive"] = self._generate_archive(name, source, edge)
        return {"sequence": {"tasks": tasks}}

    def _generate_archive(self, name, source, edge):
        parent = self._rng.choice(("archive", self._remote_directory, None))
        settings = {"move": source, "to": f"{parent}/{name}/"} if parent else {"delete": source}
        return {"after": [edge], "file": settings}


def _create_insert(target, value):
    return {"sql": {"connection": "dw", "query": f"INSERT INTO {target}", "parameters": [value]}}
