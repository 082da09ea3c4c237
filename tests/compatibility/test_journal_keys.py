"""The keys under which the journal stores events. Changing one needs a migration."""

import json
import sqlite3
from contextlib import closing
from dataclasses import fields

import pytest

from packtrain import events, file_changes

EVENT_KEYS = {
    "run_started": "project job parameters attempt request",
    "run_queued": "project job parameters request",
    "run_status_changed": "status",
    "run_finished": "status duration error variables",
    "validation_started": "",
    "validation_finished": "problems",
    "task_started": "kind attempt transaction fingerprint on_resume after",
    "task_finished": (
        "kind status duration error absorbed counts counted_up_to transaction after writes"
    ),
    "task_retrying": "attempt wait error",
    "rolled_back": "",
    "progress": "counts",
    "log": "level message fields",
    "decided": "key value is_repeat writes",
    "absorbed": "counted_up_to",
    "file_staged": "value",
    "inputs_recorded": "value",
    "effects_recorded": "has_written has_added_rows loaded_tables has_autocommitted value",
    "commit_started": "database files writes signals",
    "commit_finished": "committed",
    "overruled": "done",
    "signal_sent": "name key value",
    "approval_requested": "message notify",
    "approval_decided": "is_approved comment decision_time",
    "wait_started": "wait_id static_path signal message deadline attempts",
    "wait_ended": "wait_id",
}
FILE_CHANGE_KEYS = {
    "append": "staged target header_size is_first",
    "delete": "path version is_move_source",
    "make_directory": "path mode",
    "merge": "parts target function",
    "move": "source target version inode overwrite",
    "replace": "staged target",
}
REQUEST_KEYS = """
    checkpoint connections env firing format_options given identity inputs name notifies options
    owner parameters replaced scheduled started target trigger version
"""


def get_field_names(cls):
    return [field.name for field in fields(cls)]


def test_event_classes_have_the_stored_keys():
    classes = [value for value in vars(events).values() if isinstance(value, type)]
    actual = {cls.event: get_field_names(cls) for cls in classes if "event" in vars(cls)}
    base_fields = ["run", "path", "time", "sequence"]  # `sequence` is the row's id, not a key
    expected = {name: [*base_fields, *keys.split()] for name, keys in EVENT_KEYS.items()}
    assert actual == expected


def test_file_change_classes_have_the_stored_keys():
    classes = [value for value in vars(file_changes).values() if hasattr(value, "type_name")]
    actual = {cls.type_name: " ".join(get_field_names(cls)) for cls in classes}
    assert actual == FILE_CHANGE_KEYS


@pytest.fixture
async def stored_events(project_directory, persistent_runtime, tmp_path):
    """The journal's rows for a run that commits, and for one that fails validation."""
    committing = """
        connections: {dw: "sqlite:///dw.db"}
        variables: {n: 0}
        tasks:
          t: {sql: {connection: dw, query: CREATE TABLE t AS SELECT 1 AS n; SELECT n FROM t, into: {n: n}}}
    """
    (await persistent_runtime.run(project_directory.write("p.yaml", committing))).raise_for_status()
    await persistent_runtime.run(
        project_directory.write("q.yaml", "tasks: {t: {flow: {r: {read: missing.csv}}}}")
    )
    with closing(sqlite3.connect(tmp_path / "state" / "state.db")) as state:
        bodies = [json.loads(body) for (body,) in state.execute("SELECT body FROM journal")]
    return {body["event"]: body for body in bodies}


def test_nested_records_have_the_stored_keys(stored_events):
    assert stored_events["run_started"]["request"].keys() == set(REQUEST_KEYS.split())
    assert stored_events["run_finished"]["error"].keys() == {"path", "type", "message", "traceback"}
    [problem] = stored_events["validation_finished"]["problems"]
    assert problem.keys() == {"message", "path", "file", "line", "severity", "is_passing"}
    commit = stored_events["commit_started"]
    assert commit["database"].keys() == {"name", "folder", "settings", "receipt"}
    [[scope, name, value, writer, is_overwrite]] = commit["writes"]
    assert (scope, name, value, writer, is_overwrite) == ("p", "n", 1, "p/t", True)
