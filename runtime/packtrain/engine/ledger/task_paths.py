"""Matching of task paths, to select a job's tasks or to replace a task in a test."""

from collections.abc import Sequence

from packtrain.engine.ledger.record import get_static_path
from packtrain.model.graph_validation import HANDLER_PREFIX


def matches_task_key(path: str, key: str) -> bool:
    """Return whether `key` is the static form of `path`, or its trailing segments."""
    return f"/{get_static_path(path)}".endswith(f"/{key}")


def is_selected(path: str, only: Sequence[str], skip: Sequence[str]) -> bool:
    """Return whether the task `path` runs, given the full static paths in `only` and `skip`.

    A task in `only` also selects its descendants and ancestors. Handlers are exempt from `only`.
    """
    path_prefix = f"{get_static_path(path)}/"
    if any(path_prefix.startswith(f"{skipped_path}/") for skipped_path in skip):
        return False
    is_related = any(
        path_prefix.startswith(f"{selected_path}/") or selected_path.startswith(path_prefix)
        for selected_path in only
    )
    return not only or is_related or f"/{HANDLER_PREFIX}" in path
