"""Translates separate BEGIN TRAN and COMMIT tasks into a container with a transaction.

If they ran as ordinary tasks, the tasks between them would be recorded as complete while their work
could still be rolled back, and a resumed run would lose that work.
"""

import re
from typing import Any

from packtrain_ssis.control_flow.constraints import get_predecessor
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import RawSettings, iterate_executables

_COMMENT = re.compile(r"--.*|/\*(?s:.*?)\*/")
_CONTROL_STATEMENT = re.compile(
    r"(?i)(?:IF\s*\(?\s*@@TRANCOUNT\s*>\s*0\s*\)?\s*)?"
    r"(?:(BEGIN)\s+TRAN(?:SACTION)?|(COMMIT|ROLLBACK)(?:\s+(?:TRAN(?:SACTION)?|WORK))?)"
    r"(?:(?<=[AO]N)\s+(?:\w+|\[[^\]]+\]))?"  # The transaction's name.
    r"[\s;]*(?:GO)?"
)


def _get_control_keyword(task: RawSettings) -> str | None:
    """Return `BEGIN`, `COMMIT` or `ROLLBACK` if `task` runs only that statement, else None."""
    query = task.get("sql", {}).get("query")
    if not isinstance(query, str) or len(query) > 2_000 or task.get("disabled") is True:
        return None
    match = _CONTROL_STATEMENT.fullmatch(_COMMENT.sub("", query).strip())
    return (match[1] or match[2]).upper() if match else None


def group_transactions(tasks: dict[str, RawSettings]) -> dict[str, RawSettings]:
    """Return `tasks` with each BEGIN TRAN task replaced by a container of its transaction's tasks.

    Raise `UnsupportedError` if a container cannot express the precedence constraints.
    """
    while begin := next(
        (name for name in tasks if _get_control_keyword(tasks[name]) == "BEGIN"), None
    ):
        tasks = _group_transaction(tasks, begin)
    for name, task in tasks.items():
        if _get_control_keyword(task):
            raise _create_error(f"'{name}' follows no BEGIN TRAN in its own container")
    return tasks


def _group_transaction(tasks: dict[str, RawSettings], begin: str) -> dict[str, RawSettings]:
    """Return `tasks` with those between `begin` and its COMMIT or ROLLBACK moved into `begin`."""
    downstream = _find_downstream(tasks, {begin})
    end_names = {
        name for name in downstream if _get_control_keyword(tasks[name]) in ("COMMIT", "ROLLBACK")
    }
    end_names -= _find_downstream(tasks, end_names)
    if "COMMIT" not in (_get_control_keyword(tasks[name]) for name in end_names):
        raise _create_error(f"no COMMIT follows '{begin}' in its own container")
    connection = tasks[begin]["sql"]["connection"]
    for name in (begin, *sorted(end_names)):
        _check_replaceable(name, tasks[name], connection)
    inside = downstream - end_names - _find_downstream(tasks, end_names)
    member_names = {begin, *inside}
    body: dict[str, RawSettings] = {}
    outside: dict[str, RawSettings] = {}
    for name, task in tasks.items():
        edges = task.get("after", [])
        internal_edges = [edge for edge in edges if get_predecessor(edge) in member_names]
        if name in inside:
            if len(internal_edges) < len(edges) or any(
                _is_conditional_on(edge, begin) for edge in edges
            ):
                raise _create_error(f"'{name}' depends on more than the transaction's own tasks")
            task["after"] = [edge for edge in edges if edge != begin]
            body[name] = _enlist_task(task, connection)
        elif name in end_names:
            outcome = "success" if _get_control_keyword(task) == "COMMIT" else "failure"
            if internal_edges != edges or not all(
                _is_unconditional(edge, outcome) for edge in edges
            ):
                raise _create_error(
                    f"'{name}' depends on more than {outcome} inside the transaction"
                )
            after = [{"task": begin, "outcome": outcome}]
            outside[name] = _replace_settings(
                task, after=after, log=f"the transaction ended in {outcome}"
            )
        elif internal_edges:
            raise _create_error(f"'{name}' follows tasks both inside and outside the transaction")
        else:
            outside[name] = task
    constraints: RawSettings = {
        key: tasks[begin][key] for key in ("after", "join") if key in tasks[begin]
    }
    outside[begin] = _replace_settings(
        tasks[begin], **constraints, transaction="required", sequence={"tasks": body}
    )
    return outside


def _check_replaceable(name: str, task: RawSettings, connection: str) -> None:
    if task["sql"]["connection"] != connection:
        raise _create_error(f"'{name}' is on another connection than its BEGIN TRAN")
    if task.keys() & {"disabled", "handlers"}:
        raise _create_error(f"'{name}' has an event handler, or an expression that can disable it")


def _replace_settings(task: RawSettings, **keys: Any) -> RawSettings:
    """Replace the content of `task` with `keys` in place, which preserves its XML location."""
    task.clear()
    task.update(keys)
    return task


def _enlist_task(task: RawSettings, connection: str) -> RawSettings:
    """Remove `not_supported` from the parts of `task` that use `connection`, and return it.

    NotSupported applies only to MSDTC. All work on a connection is inside its BEGIN TRAN.
    """
    for executable in iterate_executables(task):
        if executable.get("transaction") == "not_supported" and _uses_connection(
            executable, connection
        ):
            del executable["transaction"]
    return task


def _uses_connection(raw_settings: Any, connection: str) -> bool:
    return isinstance(raw_settings, dict) and (
        raw_settings.get("connection") == connection
        or any(_uses_connection(value, connection) for value in raw_settings.values())
    )


def _is_conditional_on(edge: Any, begin: str) -> bool:
    return get_predecessor(edge) == begin and edge != begin


def _is_unconditional(edge: Any, outcome: str) -> bool:
    """Return whether `edge` depends on `outcome` and has no expression."""
    raw_settings = {"task": edge, "outcome": "success"} if isinstance(edge, str) else edge
    return bool(raw_settings == {"task": raw_settings["task"], "outcome": outcome})


def _find_downstream(tasks: dict[str, RawSettings], start: set[str]) -> set[str]:
    """Return the names of the direct and indirect successors of the tasks in `start`."""
    successors: dict[str, list[str]] = {}
    for name, task in tasks.items():
        for edge in task.get("after", []):
            successors.setdefault(get_predecessor(edge), []).append(name)
    reached: set[str] = set()
    pending = list(start)
    while pending:
        new_names = set(successors.get(pending.pop(), ())) - reached
        pending += new_names
        reached |= new_names
    return reached


def _create_error(reason: str) -> UnsupportedError:
    return UnsupportedError("transaction across tasks", f"{reason}; use TransactionOption instead")
