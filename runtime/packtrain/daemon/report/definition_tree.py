"""The parts of a report that the journal lacks: unreached tasks, edges and the steps of flows."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from packtrain.contracts import Reading
from packtrain.engine import TaskRecord
from packtrain.engine.planning.child_loader import load_child
from packtrain.errors import PacktrainError
from packtrain.events import RunStarted
from packtrain.expressions import Expr
from packtrain.loading import FileLoader
from packtrain.model import Action, Child, Constraint, Container, Executable, Project, Task
from packtrain.model.package import For, Foreach
from packtrain.model.project import Deployment
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.runtime.target_selection import select_run_target

_STRING_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)


@dataclass(frozen=True, slots=True)
class DefinitionNode:
    """The definition of one task, loop pass, handler or package, linked to its `parent`."""

    kind: str
    definition: Executable
    project: Project
    parent: DefinitionNode | None = None

    def create_child(self, kind: str, definition: Executable) -> DefinitionNode:
        """Return a node of `kind` for `definition`, below this node and in the same project."""
        return DefinitionNode(kind, definition, self.project, self)

    def iterate_to_root(self) -> Iterator[DefinitionNode]:
        """Yield this node and then each of its ancestors."""
        node: DefinitionNode | None = self
        while node:
            yield node
            node = node.parent


class DefinitionTree:
    """Loads, through `launcher`, the definitions of the attempt that began with `started`.

    For a deployed project, it loads the version that the attempt ran.
    """

    def __init__(self, launcher: RunLauncher, started: RunStarted) -> None:
        self._catalog = launcher.require_repository().catalog
        self._started = started
        request = started.request
        read_options = Reading(
            request.get("options", {}).get("map_paths", {}),
            getattr(request.get("format_options"), "value", {}),
            is_target=True,
        )
        self._loader = FileLoader(
            launcher.plugin_cache, asyncio.to_thread, None, self._open_deployment, read_options
        )

    async def load_root(self) -> DefinitionNode | None:
        """Return the root package, or None if it is built in Python, encrypted or unreadable."""
        request = self._started.request
        target = request.get("target")
        if not target:
            return None
        try:
            selection = await select_run_target(self._loader, target, request["name"])
        except PacktrainError, OSError:
            return None
        return DefinitionNode("top", selection.package, selection.project)

    async def load_children(
        self, node: DefinitionNode, child_records: Mapping[str, TaskRecord]
    ) -> dict[str, DefinitionNode]:
        """Return the children of `node` by name.

        Loop passes and handlers are included only if they are among `child_records`.
        """
        action = node.definition.action if isinstance(node.definition, Task) else node.definition
        children: dict[str, DefinitionNode] = {}
        if isinstance(action, For | Foreach) and node.kind != "pass":
            for name in child_records:
                if name.startswith("["):
                    children[name] = node.create_child("pass", node.definition)
        elif isinstance(action, Container):
            for name, task in action.tasks.items():
                children[name] = node.create_child(task.kind, task)
        elif isinstance(action, Child):
            children = await self._load_child_package(node, action, child_records)
        for name, record in child_records.items():
            if record.is_handler:
                handler = _find_handler(node, record)
                if handler:
                    children[name] = handler
        return children

    async def describe_task(
        self, node: DefinitionNode | None, record: TaskRecord | None
    ) -> dict[str, Any]:
        """Return the `after`, `description` and `steps` keys of a task in the report.

        If the file was edited after the run, `record` takes precedence over `node`.
        """
        definition = None
        if node and node.kind != "pass":
            definition = node.definition
        edges = {}
        steps = []
        if isinstance(definition, Task):
            edges = {constraint.task: _describe_edge(constraint) for constraint in definition.after}
            steps = await self._describe_steps(definition, record)
        if record and not edges.keys() >= set(record.after):
            edges = {name: {"task": name} for name in record.after}
        return {
            "after": list(edges.values()),
            "description": definition and definition.description,
            "steps": steps,
        }

    async def _describe_steps(self, task: Task, record: TaskRecord | None) -> list[dict[str, Any]]:
        """Return the steps of `task`, unless it has changed since `record` was written."""
        if not isinstance(task.action, Action):
            return []
        try:
            task_type = await self._loader.load_task_type(task.action.kind)
            steps = task_type.get_inner_steps(task.action.settings)
            if not steps or (record and record.fingerprint not in (None, task.fingerprint)):
                return []
        except PacktrainError:
            return []
        return [
            {"name": name, "kind": kind, "inputs": inputs} for name, (kind, inputs) in steps.items()
        ]

    async def _open_deployment(self, project_name: str) -> Deployment:
        version = None
        if project_name == self._started.project:
            version = self._started.request["version"]
        return await self._catalog.open(project_name, version)

    async def _load_child_package(
        self, caller: DefinitionNode, child: Child, child_records: Mapping[str, TaskRecord]
    ) -> dict[str, DefinitionNode]:
        recorded_name = next(
            (name for name, record in child_records.items() if record.kind == "child"), None
        )
        if recorded_name and child.name is not None:  # an expression may have selected the package
            child = child.copy_with(name=recorded_name)
        loaded = await load_child(self._loader, caller.project, child)
        if not loaded:
            return {}
        project, package = loaded
        if recorded_name:
            if recorded_name != package.name:
                return {}
        elif any(node.definition is package for node in caller.iterate_to_root()):
            return {}  # a recursive package is expanded only as deep as the run went
        return {package.name: DefinitionNode("child", package, project, caller)}


def _find_handler(event_source: DefinitionNode, record: TaskRecord) -> DefinitionNode | None:
    """Return the definition of the handler that `record` describes.

    A handler is recorded under `event_source`, but may be defined on any of its ancestors.
    """
    event_name = record.name.split(":")[1]
    recorded_task_names = {child.name for child in record.children.values()}
    if not recorded_task_names:
        return None
    for owner in event_source.iterate_to_root():
        for name, handler in owner.definition.handlers.items():
            if name == event_name and handler.tasks.keys() >= recorded_task_names:
                return owner.create_child("handler", handler)
    return None


def _describe_edge(constraint: Constraint) -> dict[str, str]:
    edge = {"task": constraint.task}
    if constraint.outcome != "success":
        edge["outcome"] = constraint.outcome
    for key, condition in (("when", constraint.when), ("or_when", constraint.or_when)):
        if isinstance(condition, Expr):
            # String literals are omitted, since one could be a secret in a comparison.
            edge[key] = _STRING_LITERAL.sub('"…"', condition.text)
        elif condition:
            edge[key] = "a function says so"
    return edge
