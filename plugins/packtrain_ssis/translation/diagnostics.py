"""Errors, warnings and usage information that are collected while a package is translated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from packtrain.errors import Problem
from packtrain_ssis.errors import Blocker
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.output_values import RawSettings, Setting


class ConnectionManager(NamedTuple):
    """A connection manager."""

    name: str
    kind: str
    """`OLEDB`, `ADO.NET`, `FLATFILE`, `EXCEL`, `CACHE` and so on."""
    node: Node
    is_shared: bool
    """Whether it belongs to the project, not to one package."""

    @property
    def data(self) -> Node:
        """The element with the settings that are specific to `kind`."""
        object_data = self.node.require_child("ObjectData")
        if len(object_data.nodes) != 1:
            raise object_data.create_error(f"the connection manager '{self.name}' has no settings")
        return object_data.nodes[0].mark_read()


class SavedTable(NamedTuple):
    """A table's metadata, as saved in a package."""

    name: Setting
    columns: Mapping[str, str]
    """Types as `columns` of a `read` step takes them, such as `DT_WSTR(50)`."""


class ScriptReference(NamedTuple):
    """A Script Task or Script Component, which needs a Python replacement."""

    path: str
    """The key in `scripts.yaml`: `Package/Container/Task`, then the component's name if any."""
    is_component: bool
    notes: str
    """The script's variables or columns, for the comment in a generated stub."""


@dataclass
class Diagnostics:
    """Everything that the translation of one package collects besides its raw settings."""

    blockers: list[Blocker] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    tables: list[SavedTable] = field(default_factory=list)
    scripts: list[ScriptReference] = field(default_factory=list)
    managers: dict[str, ConnectionManager] = field(default_factory=dict)
    """The connection managers in use, by name."""
    system_variables: set[str] = field(default_factory=set)
    variables: dict[str, RawSettings] = field(default_factory=dict)
    """Generated variables, such as the one that stores a lookup cache."""
    parameters: dict[str, RawSettings] = field(default_factory=dict)
    """Generated parameters, by `$Package::name` or `$Project::name`."""
    path_only_managers: set[str] = field(default_factory=set)
    """Flat file managers that some task uses only for their path."""
    children: set[str] = field(default_factory=set)
    """The project's packages that this package may call."""
    child_files: list[Setting] = field(default_factory=list)
    project_parameters: set[str] = field(default_factory=set)
    """The project's parameters that this package reads."""
    assigned_variables: set[str] = field(default_factory=set)
    """The variables that its tasks and loops set."""
    undeclared_variables: set[str] = field(default_factory=set)
    """The variables that it uses without a declaration. A parent package may declare them."""

    def get_parameters(self, owner: str) -> dict[str, RawSettings]:
        """Return the generated parameters in the namespace `owner`, by unqualified name."""
        names = (name for name in self.parameters if name.startswith(owner))
        return {name.partition("::")[2]: self.parameters[name] for name in names}
