"""Moves and deletes take effect at their commit, and take no input that was not loaded."""

import json

import pytest

LOAD = {
    "flow": {
        "source": {"read": {"file": {"expr": "@item"}, "columns": {"id": "int"}}},
        "save": {"write": {"connection": "dw", "table": "sales", "create": True}},
    }
}
GATE = {"process": ["test", "-e", "ready"]}


def write_package(project_directory, tasks, **keys):
    package = {"connections": {"dw": "sqlite:///dw.db"}, "tasks": tasks, **keys}
    return project_directory.write("p.yaml", json.dumps(package))


def create_loop(pattern="in/*.csv", **tasks):
    return {"foreach": {"files": pattern, "tasks": tasks}}


def list_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in files)


def get_ids(project_directory):
    return [row_id for (row_id,) in project_directory.run_sql("SELECT id FROM sales ORDER BY id")]


@pytest.fixture
def inbox(project_directory):
    project_directory.write("in/a.csv", "id\n1\n")
    project_directory.write("in/b.csv", "id\nx\n")
    return project_directory / "in"


@pytest.mark.parametrize("operation", ["move", "delete"])
@pytest.mark.parametrize("executor", ["coroutine", "process"])
async def test_move_in_a_transaction_waits_for_its_commit(
    project_directory, persistent_runtime, inbox, operation, executor
):
    settings = {operation: {"expr": "@item"}} | ({"to": "archive/"} if operation == "move" else {})
    loop = create_loop(load=LOAD, archive={"after": "load", "file": settings})
    project_directory.write("child.yaml", json.dumps({"tasks": {"each": loop}}))
    call = {"package": {"name": "child", "executor": executor}}
    package = write_package(project_directory, {"call": call}, transaction="required")
    failed = await persistent_runtime.run(package)
    assert (failed.status, list_files(inbox)) == ("failed", ["a.csv", "b.csv"])
    project_directory.write("in/b.csv", "id\n2\n")
    (await persistent_runtime.resume(failed.id)).raise_for_status()
    assert (get_ids(project_directory), list_files(inbox)) == ([1, 2], [])
    assert list_files(project_directory / "archive") == (
        ["a.csv", "b.csv"] if operation == "move" else []
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"move": "in/*.csv", "to": "archive/"},
        {"move": "in", "to": "archive"},
        {"delete": "in/*"},
        {"delete": "in"},
        {"clear": "in"},
    ],
    ids=str,
)
async def test_pattern_leaves_files_that_arrived_or_changed(
    project_directory, persistent_runtime, inbox, settings
):
    tasks = {"each": create_loop(load=LOAD), "archive": {"after": "each", "file": settings}}
    failed = await persistent_runtime.run(write_package(project_directory, tasks))
    project_directory.write("in/b.csv", "id\n2\n")
    project_directory.write("in/c.csv", "id\n3\n")
    project_directory.write("in/a.csv", "id\n1\n4\n")
    (await persistent_runtime.resume(failed.id)).raise_for_status()
    assert (get_ids(project_directory), list_files(inbox)) == ([1, 2], ["a.csv", "c.csv"])
    assert list_files(project_directory / "archive") == (["b.csv"] if "move" in settings else [])
    messages = [e.message async for e in persistent_runtime.history(failed.id) if e.event == "log"]
    assert any("left in place" in message and "c.csv" in message for message in messages)


async def test_pattern_takes_everything_with_include_unread(project_directory, inbox):
    archive = {"move": "in/*.csv", "to": "rejected/", "include_unread": True}
    loop = create_loop(load=LOAD | {"allow_failure": True})
    await project_directory.expect_success(
        write_package(
            project_directory, {"each": loop, "rest": {"after": "each", "file": archive}}
        ).read_text()
    )
    assert list_files(project_directory / "rejected") == ["a.csv", "b.csv"]


async def test_pattern_leaves_a_failed_file_for_the_resume(
    project_directory, persistent_runtime, inbox
):
    edge = {"task": "each", "outcome": "completion"}
    archive = {"after": edge, "file": {"move": "in/*.csv", "to": "archive/"}}
    failed = await persistent_runtime.run(
        write_package(project_directory, {"each": create_loop(load=LOAD), "archive": archive})
    )
    assert list_files(inbox) == ["b.csv"]
    project_directory.write("in/b.csv", "id\n2\n")
    (await persistent_runtime.resume(failed.id)).raise_for_status()
    assert (get_ids(project_directory), list_files(project_directory / "archive")) == (
        [1, 2],
        ["a.csv", "b.csv"],
    )


async def test_pattern_leaves_files_of_a_rolled_back_load(
    project_directory, persistent_runtime, inbox
):
    edge = {"task": "each", "outcome": "completion"}
    tasks = {
        "each": create_loop(load=LOAD) | {"transaction": "required"},
        "archive": {"after": edge, "file": {"delete": "in/*.csv"}},
    }
    assert (
        await persistent_runtime.run(write_package(project_directory, tasks))
    ).status == "failed"
    assert list_files(inbox) == ["a.csv", "b.csv"]


async def test_named_move_takes_a_failed_file(project_directory, persistent_runtime, inbox):
    reject = {
        "after": {"task": "load", "outcome": "failure"},
        "file": {"move": {"expr": "@item"}, "to": "rejected/"},
    }
    loop = create_loop(load=LOAD | {"allow_failure": True}, reject=reject)
    (
        await persistent_runtime.run(write_package(project_directory, {"each": loop}))
    ).raise_for_status()
    assert list_files(project_directory / "rejected") == ["b.csv"]


async def test_named_move_of_a_file_that_changed_after_its_load_names_the_choice(
    project_directory, persistent_runtime, inbox
):
    archive = {"after": "gate", "file": {"move": {"expr": "@item"}, "to": "archive/"}}
    loop = create_loop("in/a*", load=LOAD, gate=GATE | {"after": "load"}, archive=archive)
    failed = await persistent_runtime.run(write_package(project_directory, {"each": loop}))
    project_directory.write("in/a.csv", "id\n7\n8\n")
    project_directory.write("ready", "")
    assert (
        "has changed since this run read it"
        in (await persistent_runtime.resume(failed.id)).error.message
    )
    (await persistent_runtime.resume(failed.id, done=["each[1]/archive"])).raise_for_status()
    assert (get_ids(project_directory), project_directory.read("in/a.csv")) == ([1], "id\n7\n8\n")


async def test_pattern_takes_files_that_the_run_wrote_or_did_not_list(
    project_directory, persistent_runtime
):
    project_directory.write("in/a.csv", "id\n1\n")
    project_directory.write("in/a.done", "")
    copy = {"flow": {"source": {"read": {"file": {"expr": "@item"}}}, "out": {"write": "in/z.csv"}}}
    tasks = {"each": create_loop(copy=copy), "clear": {"after": "each", "file": {"clear": "in"}}}
    (await persistent_runtime.run(write_package(project_directory, tasks))).raise_for_status()
    assert list_files(project_directory / "in") == []


COUNT_ROWS = {"flow": {"source": {"read": {"file": {"expr": "@item"}}}, "total": {"count": {}}}}
ARCHIVE_ALL = {"after": "each", "file": {"move": "in/*.csv", "to": "archive/"}}


async def test_pattern_leaves_a_file_that_was_only_counted(
    project_directory, persistent_runtime, inbox
):
    loop = create_loop(count=COUNT_ROWS, load=LOAD | {"after": "count", "allow_failure": True})
    (
        await persistent_runtime.run(
            write_package(project_directory, {"each": loop, "all": ARCHIVE_ALL})
        )
    ).raise_for_status()
    assert (list_files(inbox), list_files(project_directory / "archive")) == (["b.csv"], ["a.csv"])


async def test_pattern_stops_at_a_file_that_a_program_may_have_loaded(
    project_directory, persistent_runtime, inbox
):
    second = {"after": "first", "allow_failure": True, "process": ["false"]}
    loop = create_loop(first={"process": ["true"]}, second=second)
    result = await persistent_runtime.run(
        write_package(project_directory, {"each": loop, "all": ARCHIVE_ALL})
    )
    assert "may have loaded it only in part" in result.error.message
    assert list_files(inbox) == ["a.csv", "b.csv"]


async def test_pattern_leaves_a_file_that_the_run_delivered_after_the_listing(
    project_directory, persistent_runtime
):
    project_directory.write("in/a.csv", "id\n1\n")
    project_directory.write("landing/b.csv", "id\n2\n")
    tasks = {
        "each": create_loop(load=LOAD),
        "deliver": {"after": "each", "file": {"move": "landing/b.csv", "to": "in/"}},
        "all": ARCHIVE_ALL | {"after": "deliver"},
    }
    (await persistent_runtime.run(write_package(project_directory, tasks))).raise_for_status()
    assert list_files(project_directory / "in") == ["b.csv"]


async def test_pattern_leaves_a_late_file_in_a_linked_directory(
    project_directory, persistent_runtime
):
    project_directory.write("mount/a.csv", "id\n1\n")
    (project_directory / "in").mkdir()
    (project_directory / "in/store").symlink_to("../mount")
    tasks = {
        "each": create_loop("in/*/*.csv", load=LOAD),
        "arrive": {"after": "each", "process": ["touch", "mount/late.csv"]},
        "all": {"after": "arrive", "file": {"delete": "in/store/*.csv"}},
    }
    (await persistent_runtime.run(write_package(project_directory, tasks))).raise_for_status()
    assert list_files(project_directory / "mount") == ["late.csv"]


async def test_repeated_delete_leaves_the_next_file_of_that_name(
    project_directory, persistent_runtime
):
    project_directory.write("orders.csv", "id\n1\n")
    load = {"flow": LOAD["flow"] | {"source": {"read": "orders.csv"}}}
    tasks = {
        "gate": GATE,
        "load": load | {"after": {"task": "gate", "outcome": "completion"}},
        "delete": {"after": "load", "file": {"delete": "orders.csv"}},
    }
    failed = await persistent_runtime.run(write_package(project_directory, tasks))
    project_directory.write("orders.csv", "id\n2\n")
    project_directory.write("ready", "")
    (await persistent_runtime.resume(failed.id)).raise_for_status()
    assert (get_ids(project_directory), project_directory.read("orders.csv")) == (["1"], "id\n2\n")


async def test_move_after_failure_edge_survives_rollback(
    project_directory, persistent_runtime, inbox
):
    reject = {
        "after": {"task": "load", "outcome": "failure"},
        "file": {"move": {"expr": "@item"}, "to": "rejected/"},
    }
    body = {"tasks": {"load": LOAD, "reject": reject}}
    loop = create_loop(one={"transaction": "required", "allow_failure": True, "sequence": body})
    (
        await persistent_runtime.run(write_package(project_directory, {"each": loop}))
    ).raise_for_status()
    assert (get_ids(project_directory), list_files(project_directory / "rejected")) == (
        [1],
        ["b.csv"],
    )


async def test_pending_delete_skips_file_that_program_rewrote(project_directory, inbox):
    project_directory.write("new.csv", "id\n5\n")
    tasks = chain_tasks(
        {"file": {"clear": "in"}},
        {"process": ["cp", "new.csv", "in/a.csv"]},
        create_loop(load=LOAD),
    )
    await project_directory.expect_success(
        write_package(project_directory, tasks, transaction="required").read_text()
    )
    assert (get_ids(project_directory), list_files(inbox)) == ([5], ["a.csv"])
    assert any("this task still sees" in message for message in project_directory.log)


async def test_pending_delete_of_a_file_that_a_program_appended_to_fails(project_directory, inbox):
    tasks = chain_tasks(
        {"file": {"delete": "in/a.csv"}}, {"process": ["sh", "-c", "echo 2 >> in/a.csv"]}
    )
    message = await project_directory.expect_failure(
        write_package(project_directory, tasks, transaction="required").read_text()
    )
    assert "has grown since it was deleted" in message


async def test_wait_ignores_a_file_whose_delete_is_pending(project_directory, inbox):
    wait = {"timeout": "100ms", "wait": {"file": "in/a.csv", "stable_for": 0}}
    tasks = chain_tasks({"file": {"delete": "in/a.csv"}}, wait)
    package = write_package(project_directory, tasks, transaction="required").read_text()
    assert "timed out" in await project_directory.expect_failure(package)


def chain_tasks(*actions):
    tasks = {}
    for index, action in enumerate(actions):
        edge = {"after": f"t{index - 1}"} if index else {}
        tasks[f"t{index}"] = {**action, **edge, "delay_validation": True}
    return tasks


def write_text_to(target):
    return {"flow": {"source": {"read": "new.csv"}, "out": {"write": target}}}


NEW = "v\nnew\n"
OLD = "v\nold\n"


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([{"file": {"delete": "d/x.csv"}}, write_text_to("d/x.csv")], {"x.csv": NEW}),
        ([{"file": {"clear": "d"}}, write_text_to("d/y.csv")], {"y.csv": NEW}),
        (
            [{"file": {"rename": "d/x.csv", "to": "y.csv"}}, write_text_to("d/x.csv")],
            {"x.csv": NEW, "y.csv": OLD},
        ),
        (
            [
                {"file": {"copy": "new.csv", "to": "next/"}},
                {"file": {"move": "d", "to": "previous"}},
                {"file": {"move": "next", "to": "d"}},
            ],
            {"new.csv": NEW},
        ),
        ([{"file": {"delete": "d"}}, {"file": {"make_folder": "d"}}], {}),
        (
            [{"file": {"clear": "d"}}, {"file": {"copy": "old.csv", "to": "d/x.csv"}}],
            {"x.csv": OLD},
        ),
        (
            [{"file": {"clear": "d"}}, {"file": {"move": "old.csv", "to": "d/x.csv"}}],
            {"x.csv": OLD},
        ),
        (
            [
                {"file": {"rename": "d/x.csv", "to": "y.csv"}},
                {"file": {"move": "new.csv", "to": "d/x.csv"}},
            ],
            {"x.csv": NEW, "y.csv": OLD},
        ),
        (
            [{"file": {"clear": "d"}}, write_text_to({"file": "d/x.csv", "mode": "append"})],
            {"x.csv": NEW},
        ),
        (
            [
                {"file": {"clear": "d"}},
                create_loop("d/*.csv", stale={"fail": "a deleted file was listed"}),
            ],
            {},
        ),
    ],
)
async def test_transaction_gives_the_result_of_its_tasks_in_order(
    project_directory, actions, expected
):
    for name, text in {"d/x.csv": OLD, "old.csv": OLD, "new.csv": NEW}.items():
        project_directory.write(name, text)
    await project_directory.expect_success(
        json.dumps({"transaction": "required", "tasks": chain_tasks(*actions)})
    )
    assert {path.name: path.read_text() for path in (project_directory / "d").iterdir()} == expected


@pytest.mark.parametrize(
    "second_action",
    [
        {"flow": {"source": {"read": "x.csv"}, "out": {"write": "z.csv"}}},
        {"flow": {"source": {"read": "d/x.csv"}, "out": {"write": "z.csv"}}},
        {"file": {"move": "d/x.csv", "to": "z.csv"}},
        create_loop("d/*.csv", say={"log": "listed"}),
    ],
)
async def test_transaction_rejects_work_that_needs_a_pending_move(project_directory, second_action):
    for name in ("x.csv", "new.csv", "d/other.txt"):
        project_directory.write(name, OLD)
    tasks = chain_tasks({"file": {"move": "x.csv", "to": "d/"}}, second_action)
    message = await project_directory.expect_failure(
        json.dumps({"transaction": "required", "tasks": tasks})
    )
    assert "take effect at its commit" in message
    assert list_files(project_directory.path) == ["d/other.txt", "main.yaml", "new.csv", "x.csv"]
