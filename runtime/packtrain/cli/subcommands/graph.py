"""The command `graph`."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import click

from packtrain.cli import options, output, state_paths
from packtrain.expressions import Expr
from packtrain.model import Child, Constraint, Container, Executable, Task

_INDENT = "  "
_SPECIAL_CHARACTERS = '"#&<>`|%'


@click.command()
@options.target
@options.state
@options.run_async
async def graph(target: str, name: str | None, state: Path | None) -> None:
    """Draw a package as a Mermaid flowchart."""
    async with state_paths.create_loading_runtime(target, state) as runtime:
        package = await runtime.load(target, name)
    lines = ["flowchart TD", *_render_scope(package, package, count(1), _INDENT)]
    output.print_line("\n".join(lines))


def _render_scope(
    executable: Executable, container: Container | None, node_numbers: Iterator[int], indent: str
) -> Iterator[str]:
    """Yield the nodes and edges of the tasks in `container`, and the handlers of `executable`."""
    tasks = container.tasks if container else {}
    node_ids = {name: f"t{next(node_numbers)}" for name in tasks}
    for name, task in tasks.items():
        yield from _render_task(name, task, node_ids[name], node_numbers, indent)
    for name, task in tasks.items():
        for edge in task.after:
            yield f"{indent}{node_ids[edge.task]} {_format_arrow(edge, task.join)} {node_ids[name]}"
    for event_name, handler in executable.handlers.items():
        yield f"{indent}subgraph t{next(node_numbers)}[{_quote(f'on {event_name}')}]"
        yield from _render_scope(handler, handler, node_numbers, indent + _INDENT)
        yield f"{indent}end"


def _render_task(
    name: str, task: Task, node_id: str, node_numbers: Iterator[int], indent: str
) -> Iterator[str]:
    action = task.action
    child_package = None
    if isinstance(action, Child):
        child_package = action.name or action.file
    description = task.kind
    if isinstance(child_package, str):
        description += f" {child_package}"
    if task.disabled is True:
        description += ", disabled"
    label = _quote(f"{name} ({description})")
    if isinstance(action, Container) or task.handlers:
        container = action if isinstance(action, Container) else None
        yield f"{indent}subgraph {node_id}[{label}]"
        yield from _render_scope(task, container, node_numbers, indent + _INDENT)
        yield f"{indent}end"
    elif child_package:
        yield f"{indent}{node_id}[[{label}]]"
    else:
        yield f"{indent}{node_id}[{label}]"


def _format_arrow(edge: Constraint, join: str) -> str:
    labels = []
    if edge.outcome != "success":
        labels.append(str(edge.outcome))
    if edge.when is not None:
        labels.append(_format_condition(edge.when))
    if edge.or_when is not None:
        labels.append(f"or {_format_condition(edge.or_when)}")
    arrow = "-->" if join == "all" else "-.->"
    if not labels:
        return arrow
    return f"{arrow}|{_quote(', '.join(labels))}|"


def _format_condition(condition: object) -> str:
    return condition.text if isinstance(condition, Expr) else "if"


def _quote(text: str) -> str:
    """Return `text` as a Mermaid string on one line, with entity codes for special characters."""
    escaped_text = "".join(
        f"#{ord(character)};" if character in _SPECIAL_CHARACTERS else character
        for character in " ".join(text.split())
    )
    return f'"{escaped_text}"'
