r"""Resolves property paths, such as `\Package\Loop.Variables[User::Day].Value`.

Configurations and dtexec's `/Set` use them to override a package's values.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packtrain.errors import format_unknown_name
from packtrain_ssis.control_flow.declarations import get_variable_name
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.diagnostics import ConnectionManager

_SEGMENT = re.compile(
    r"\\(?P<task>[^\\.]+)|\.(?P<word>\w+)(?:\[(?P<key>\[.*?\]\.\[.*?\]|[^\]]*)\])?"
)

_CANONICAL_NAMES = {
    name.casefold(): name
    for name in (
        "Value", "Disable", "ConnectionString", "ServerName", "InitialCatalog", "UserName",
        "Password", "MaximumErrorCount", "SqlStatementSource",
    )
}  # fmt: skip
_COLLECTIONS = {
    "eventhandlers": ("EventHandlers", "EventName"),
    "configurations": ("Configurations", "ObjectName"),
    "logproviders": ("LogProviders", "ObjectName"),
}


class BadPathError(UnsupportedError):
    """The property `path` is malformed, or does not identify a property that can be set."""

    KIND = "bad property path"

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(self.KIND, f"{path}: {reason}")


@dataclass(frozen=True)
class PropertyResolver:
    """Resolves and assigns property paths in `package`, `managers` and `project_parameters`.

    Each method raises `BadPathError` for an invalid `path`.
    """

    package: Node
    managers: Mapping[str, ConnectionManager]
    project_parameters: Sequence[Node]

    def assign(self, path: str, value: str) -> None:
        """Override the property at `path` with `value`, as dtexec's `/Set` does."""
        owner, name = self.resolve(path)
        owner.set_named("PropertyValue", name, value)

    def configure(self, path: str, value: str) -> None:
        """Set the property at `path` to `value`, replacing an earlier configuration's value."""
        owner, name = self.find_writable(path)
        if owner.tag == "Variable":
            owner.remove_named("PropertyExpression", name)  # From an environment configuration.
        owner.set_named("PropertyValue", name, value)

    def find_writable(self, path: str) -> tuple[Node, str]:
        """Like `resolve`, but reject a `path` to a read-only variable."""
        owner, name = self.resolve(path)
        if owner.tag == "Variable" and name == "Value" and owner.get_flag("ReadOnly"):
            raise BadPathError(path, "the variable is read-only")
        return owner, name

    def resolve(self, path: str) -> tuple[Node, str]:
        """Return the element that owns the property at `path`, and the property's name."""
        relative_path = re.sub(r"(?i)^\\Package(?=[\\.])", "", path.strip())
        segments = list(_SEGMENT.finditer(relative_path))
        if (
            relative_path == path.strip()
            or "".join(segment[0] for segment in segments) != relative_path
        ):
            raise BadPathError(
                path, r"expected a path such as \Package.Variables[User::Name].Value"
            )
        owner = self.package
        for segment in segments[:-1]:
            try:
                owner = self._resolve_segment(owner, segment)
            except KeyError as error:
                raise BadPathError(path, error.args[0]) from None
        word = segments[-1]["word"]
        key = segments[-1]["key"]
        if word is None:
            raise BadPathError(path, "the path does not end in a property")
        if key is None or word.casefold() == "properties":
            name = key or word
            return owner, _CANONICAL_NAMES.get(name.casefold(), name)
        return self.resolve(f"{path.strip()}.Value")

    def _resolve_segment(self, owner: Node, segment: re.Match[str]) -> Node:
        """Return the child of `owner` that `segment` names, or raise `KeyError` with a message."""
        if segment["task"]:
            return _require_node(
                "task", segment["task"], _index_members(owner, "Executables", "ObjectName")
            )
        key = segment["key"] or ""
        match segment["word"].casefold():
            case "variables" | "parameters":
                nodes_by_name = self._get_variables(owner)
                if "::" not in key:
                    nodes_by_name = {
                        name.partition("::")[2]: node for name, node in nodes_by_name.items()
                    }
                if key not in nodes_by_name:
                    raise KeyError(format_unknown_name("variable", key, nodes_by_name))
                return nodes_by_name[key]
            case "connections":
                if manager := self.managers.get(key.upper()):
                    return manager.node
                return _require_node(
                    "connection",
                    key,
                    {manager.name: manager.node for manager in self.managers.values()},
                )
            case word if word in _COLLECTIONS:
                return _require_node(word[:-1], key, _index_members(owner, *_COLLECTIONS[word]))
            case "foreachenumerator":
                return _require_node(
                    "part", "ForEachEnumerator", {node.tag: node for node in owner.nodes}
                )
        raise KeyError(f"{segment['word']} cannot be set")

    def _get_variables(self, owner: Node) -> dict[str, Node]:
        nodes_by_name = {f"$Project::{node.get('Name')}": node for node in self.project_parameters}
        for node in _get_members(self.package, "PackageParameters"):
            nodes_by_name[f"$Package::{node.get('ObjectName')}"] = node
        return nodes_by_name | {
            get_variable_name(node): node for node in _get_members(owner, "Variables")
        }


def _get_members(owner: Node, tag: str) -> list[Node]:
    return [
        node for collection in owner.nodes if collection.tag == tag for node in collection.nodes
    ]


def _index_members(owner: Node, tag: str, attribute: str) -> dict[str, Node]:
    return {node.attributes.get(attribute, ""): node for node in _get_members(owner, tag)}


def _require_node(kind: str, name: str, nodes_by_name: Mapping[str, Node]) -> Node:
    for candidate, node in nodes_by_name.items():
        if candidate.casefold() == name.casefold():
            return node
    raise KeyError(format_unknown_name(kind, name, nodes_by_name))
