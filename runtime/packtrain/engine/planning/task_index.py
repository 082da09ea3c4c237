"""Listing the tasks that a run can reach, from definitions alone."""

from collections.abc import AsyncIterator, Iterator

from packtrain.contracts import DefinitionLoader
from packtrain.engine.planning.child_loader import load_child
from packtrain.model import Child, Container, Executable, Package, Project, Task
from packtrain.model.graph_validation import HANDLER_PREFIX


async def iterate_reachable_tasks(
    library: DefinitionLoader, project: Project, package: Package
) -> AsyncIterator[tuple[str, Task]]:
    """Yield the static path and definition of each task in `package` and in its children.

    It omits children whose reference is computed, and does not follow recursive calls.
    """
    stack: list[tuple[str, Project, tuple[Package, ...]]] = [(package.name, project, (package,))]
    while stack:
        package_path, project, call_chain = stack.pop()
        for path, task in walk_tasks(package_path, call_chain[-1]):
            yield path, task
            if not isinstance(task.action, Child):
                continue
            loaded = await load_child(library, project, task.action)
            if loaded is None:
                continue
            child_project, child = loaded
            if not any(child is caller for caller in call_chain):
                stack.append((f"{path}/{child.name}", child_project, (*call_chain, child)))


def walk_tasks(root_path: str, root: Executable) -> Iterator[tuple[str, Task]]:
    """Yield the static path and definition of each task in `root`, but not in child packages."""
    stack: list[tuple[str, Executable]] = [(root_path, root)]
    while stack:
        path, definition = stack.pop()
        content: object = definition
        if isinstance(definition, Task):
            yield path, definition
            content = definition.action
        for event, handler in definition.handlers.items():
            stack.append((f"{path}/{HANDLER_PREFIX}{event}", handler))
        if isinstance(content, Container):
            stack += [(f"{path}/{name}", task) for name, task in content.tasks.items()]
