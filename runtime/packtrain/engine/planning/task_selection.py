"""Checking the task and connection names that a request or a job refers to."""

from collections.abc import Collection, Mapping
from typing import Any

from packtrain.contracts import TaskType
from packtrain.engine.frame import Run
from packtrain.engine.ledger.task_paths import matches_task_key
from packtrain.engine.planning.task_index import iterate_reachable_tasks
from packtrain.engine.scope.connections import iterate_connections
from packtrain.errors import RefusedError, format_unknown_name
from packtrain.model import Action, Settings, Task


async def resolve_overrides(run: Run) -> None:
    """Set `run.only`, `run.skip` and `run.replacements`. Reject an override that matches nothing.

    A misspelt override would otherwise let the real task or connection be used.
    """
    options = run.options
    if not (options.job or options.replace or options.connections):
        return
    scope = run.root.package
    declared_names = dict(iterate_connections(run.root))
    undeclared_names = options.connections.keys() - declared_names if declared_names else set()
    only_keys = options.job.only if options.job else ()
    skip_keys = options.job.skip if options.job else ()
    if not (options.replace or only_keys or skip_keys or undeclared_names):
        return
    reachable_tasks = iterate_reachable_tasks(run.library, scope.project, scope.definition)
    tasks = {path: task async for path, task in reachable_tasks}
    for name in undeclared_names:
        if not any(_uses_connection(task, name) for task in tasks.values()):
            raise RefusedError(format_unknown_name("connection", name, declared_names))
    for key, replacement in options.replace.items():
        await _add_replacement(run, key, replacement, tasks)
    paths_by_key = {
        key: _find_task_paths(key, tasks, run.root.path) for key in (*only_keys, *skip_keys)
    }
    run.only = [path for key in only_keys for path in paths_by_key[key]]
    run.skip = [path for key in skip_keys for path in paths_by_key[key]]


async def _add_replacement(run: Run, key: str, replacement: Any, tasks: Mapping[str, Task]) -> None:
    """`key` names tasks, or else has the form `task/step`."""
    task_key, _, step_name = key.rpartition("/")
    has_task = any(matches_task_key(path, key) for path in tasks)
    actions = {
        path: run.replacements.get(path, task).action
        for path, task in tasks.items()
        if task_key and not has_task and matches_task_key(path, task_key)
    }
    plugin_actions = {
        path: action for path, action in actions.items() if isinstance(action, Action)
    }
    if not plugin_actions:
        _find_task_paths(key, tasks, run.root.path)
        run.replacements[key] = replacement if isinstance(replacement, Task) else Task(replacement)
    for path, action in plugin_actions.items():
        task_type = action.task_type or await run.library.load_task_type(action.kind)
        assert issubclass(task_type, TaskType)
        step_names = task_type.get_inner_steps(action.settings)
        if step_name not in step_names:
            raise RefusedError(f"{path}: {format_unknown_name('step', step_name, step_names)}")
        try:
            settings = task_type.replace_inner_step(action.settings, step_name, replacement)
        except ValueError as error:
            raise RefusedError(f"cannot replace {path}/{step_name}: {error}") from None
        run.replacements[path] = Task(Action(action.kind, settings, task_type))


def _find_task_paths(key: str, paths: Collection[str], package_path: str) -> list[str]:
    """Return the `paths` that `key` names. A task of the top package hides deeper ones."""
    if f"{package_path}/{key}" in paths:
        return [f"{package_path}/{key}"]
    matches = [path for path in paths if matches_task_key(path, key)]
    if not matches:
        names = (path.rpartition("/")[2] for path in paths)
        raise RefusedError(format_unknown_name("task", key, names))
    return matches


def _uses_connection(task: Task, name: str) -> bool:
    return _contains_value(getattr(task.action, "settings", None), name)


def _contains_value(tree: Any, value: str) -> bool:
    if isinstance(tree, Settings):
        tree = dict(tree)
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list):
        return any(_contains_value(item, value) for item in tree)
    return bool(tree == value)
