"""Detection of success edges from tasks that cannot succeed."""

from contextlib import suppress

from packtrain.contracts import TaskType
from packtrain.engine.ledger.task_paths import is_selected, matches_task_key
from packtrain.engine.run_state import RunState
from packtrain.errors import Problem
from packtrain.model import Action, Container, Executable, Package, Task
from packtrain.model.graph_validation import HANDLER_PREFIX
from packtrain.model.package import Constraint


async def find_unreachable_edges(run: RunState, package: Package, path: str) -> list[Problem]:
    """Return a problem for each success edge in `package`, at `path`, that is never taken.

    The check uses only definitions, so `delay_validation` does not postpone it.
    """
    problems: list[Problem] = []
    stack: list[tuple[str, Executable]] = [(path, package)]
    while stack:
        path, executable = stack.pop()
        if executable.disabled is True:
            continue
        for event, handler in executable.handlers.items():
            stack.append((f"{path}/{HANDLER_PREFIX}{event}", handler))
        container = executable.action if isinstance(executable, Task) else executable
        if not isinstance(container, Container):
            continue
        for number, (name, task) in enumerate(container.tasks.items(), 1):
            await run.yield_periodically(number)
            if task.extent[0]:
                stack.append((f"{path}/{name}", task))
        if container.successors:
            failing_names = await _find_failing_tasks(run, container, path)
            if failing_names:
                problems += _check_edges(container, path, failing_names)
    return problems


async def _find_failing_tasks(run: RunState, container: Container, path: str) -> set[str]:
    """Return the names of the tasks in `container` that have a successor and always fail."""
    failing_names = set()
    for number, name in enumerate(container.successors, 1):
        await run.yield_periodically(number)
        task = container.tasks[name]
        if task.disabled is not False or not isinstance(task.action, Action):
            continue
        task_type = task.action.task_type or run.library.loaded_task_types.get(task.action.kind)
        if task_type is None:
            with suppress(Exception):  # the task's own check reports an unknown type
                task_type = await run.library.load_task_type(task.action.kind)
        if not (task_type and issubclass(task_type, TaskType) and task_type.always_fails):
            continue
        task_path = f"{path}/{name}"
        is_replaced = any(matches_task_key(task_path, key) for key in run.replacements)
        if not is_replaced and is_selected(task_path, run.only, run.skip):
            failing_names.add(name)
    return failing_names


def _check_edges(container: Container, path: str, failing_names: set[str]) -> list[Problem]:
    problems = []
    for name, task in container.tasks.items():
        edges = [edge for edge in task.after if _is_unreachable(edge, failing_names)]
        can_run = task.join == "any" and len(edges) < len(task.after)
        consequence = "this edge is never taken" if can_run else f"'{name}' would never run"
        file, line = task.place
        for edge in edges:
            message = (
                f"'{name}' waits for the success of '{edge.task}', which either fails or does not "
                f"run, so {consequence}. To write a guard, remove any 'when' from the edge into "
                f"'{edge.task}' and disable it when all is well, as in "
                'disabled: {expr: "@rows > 0"}'
            )
            problem = Problem(
                message=message,
                path=f"{path}/{name}",
                file=file,
                line=line,
                severity="warning" if can_run else "error",
            )
            problems.append(problem)
    return problems


def _is_unreachable(edge: Constraint, failing_names: set[str]) -> bool:
    return edge.task in failing_names and edge.outcome == "success" and edge.or_when is None
