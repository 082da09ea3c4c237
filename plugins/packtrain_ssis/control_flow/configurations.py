"""Package configurations: values from an XML file, the environment, a parent or a table."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from packtrain.errors import TaskError
from packtrain.model.path_mapping import PathResolver
from packtrain_ssis.control_flow.connections import SERVER_KINDS, get_manager_parameter_name
from packtrain_ssis.control_flow.declarations import (
    VARIANT_TYPES,
    declare_secret,
    ignore_identity,
    read_value,
)
from packtrain_ssis.control_flow.property_paths import BadPathError, PropertyResolver
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.project_files import read_file
from packtrain_ssis.source.xml_document import Node, parse
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings

_CONFIGURATION_TYPES = {
    "0": ("parent", False), "1": ("file", False), "2": ("environment", False),
    "4": ("parent", True), "5": ("file", True), "7": ("table", False), "8": ("table", True),
}  # fmt: skip
"""The source of each ConfigurationType, and whether an environment variable names it."""
_DATABASE_PROPERTIES = ("ServerName", "InitialCatalog", "UserName", "Password")
NAMESPACE = "Configured"


def apply_file(file: Path, properties: PropertyResolver, context: TranslationContext) -> None:
    """Apply the `.dtsConfig` `file` to `properties`. An entry with an invalid path is a warning."""
    root = parse(read_file(file), str(file))
    if root.tag != "DTSConfiguration":
        raise root.create_error("the root element is not <DTSConfiguration>")
    for entry in root.get_children("Configuration"):
        try:
            properties.configure(entry.require("Path"), entry.require_child("ConfiguredValue").text)
        except BadPathError as error:  # Several packages often share one file.
            context.warn(str(error), entry)


@dataclass
class ConfigurationLoader:
    """Applies a package's configurations by editing its XML tree.

    A file is resolved with `locator` and read now. The other sources are bound to parameters,
    variables and tasks, and are read at run time.
    """

    properties: PropertyResolver
    context: TranslationContext
    locator: PathResolver
    tables: list[RawSettings] = field(default_factory=list)
    """The settings of the `ssis.configure` tasks, which must run before all others."""
    _variables: dict[str, Node] = field(default_factory=dict)

    def apply(self) -> None:
        """Apply each configuration in document order, if the package enables configurations."""
        package = self.properties.package
        is_enabled = self.context.get_constant(
            package, "EnableConfigurations", package.get("EnableConfig", "False")
        )
        if self.context.get_flag(package, "SuppressConfigurationWarnings"):
            self.context = replace(
                self.context, diagnostics=replace(self.context.diagnostics, warnings=[])
            )
        if not package.parse_flag("EnableConfigurations", is_enabled):
            package.ignore("Configurations")
            return
        for node in package.get_children("Configurations", "Configuration"):
            with self.context.collect_blockers(node):
                try:
                    self._apply_configuration(node)
                except BadPathError as error:
                    self._warn_unused(str(error), node)

    def _apply_configuration(self, node: Node) -> None:
        ignore_identity(node)
        if node.get("ConfigurationType") in ("3", "6"):
            raise UnsupportedError("configuration in the Windows registry", node.get("ObjectName"))
        kind, is_indirect = node.get_choice(
            "ConfigurationType", _CONFIGURATION_TYPES, _CONFIGURATION_TYPES["0"]
        )
        source = self.context.get_constant(
            node, "ConfigurationString", node.get("ConfigurationString")
        )
        target = node.get("ConfigurationVariable")
        if is_indirect and source not in os.environ:
            self._warn_unused(f"the environment variable {source} is not set", node)
            return
        if is_indirect:
            source = os.environ[source]
        match kind:
            case "file":
                self._apply_file(source, node)
            case "table":
                self._bind_table(source, node)
            case "parent":
                self._resolve_target(target).set_named("PropertyValue", "ParentVariable", source)
            case _:
                self._bind_environment(source, self._resolve_target(target))

    def _resolve_target(self, path: str) -> Node:
        return self._get_backing_variable(*self.properties.find_writable(path))

    def _warn_unused(self, reason: str, node: Node) -> None:
        self.context.warn(
            f"the configuration '{node.get('ObjectName')}' is not used: {reason}", node
        )

    def _apply_file(self, path: str, node: Node) -> None:
        try:
            file = self.locator.locate(path)
            if file.is_file():
                apply_file(file, self.properties, self.context)
            else:
                self._warn_unused(f"{file} does not exist", node)
        except TaskError as error:
            self._warn_unused(str(error), node)

    def _bind_environment(self, name: str, variable: Node) -> None:
        type_name = variable.require_child("VariableValue").get_choice(
            "DataType", VARIANT_TYPES, "object"
        )
        saved = variable.find_named("PropertyValue", "Value") or variable.require_child(
            "VariableValue"
        )
        declaration = {
            "type": type_name,
            "default": read_value(saved.text, type_name, variable),
            "env": name,
            "sensitive": variable.get_flag("Sensitive"),
        }
        self._bind_parameter(
            f"{NAMESPACE}.{name}.{variable.get('ObjectName')}", declaration, variable
        )

    def _bind_parameter(self, parameter: str, declaration: RawSettings, variable: Node) -> None:
        self.context.diagnostics.parameters[f"$Package::{parameter}"] = declaration
        variable.set_named("PropertyExpression", "Value", f"@[$Package::{parameter}]")

    def _bind_table(self, source: str, node: Node) -> None:
        parts = [part.strip().strip('"') for part in source.split(";")]
        if len(parts) < 3:
            raise node.create_error(
                "ConfigurationString must have the form connection;table;filter"
            )
        connection = self.context.get_database_connection(parts[0])
        self.tables.append({"connection": connection, "table": parts[1], "filter": parts[2]})
        for manager in dict.fromkeys(self.properties.managers.values()):
            if manager.name == connection:
                continue
            names = ["ConnectionString"]
            if manager.kind in ("OLEDB", "ADO.NET"):
                names += _DATABASE_PROPERTIES
            for name in names:
                if manager.node.has_named("PropertyExpression", name):
                    continue
                variable = self._get_backing_variable(manager.node, name)
                if name == "Password" and not variable.require_child("VariableValue").text:
                    # The parameter is the fallback for a table that has no password row.
                    parameter = get_manager_parameter_name(manager.name, name)
                    declaration = declare_secret(parameter, is_required=False) | {"default": ""}
                    self._bind_parameter(parameter, declaration, variable)

    def _get_backing_variable(self, owner: Node, name: str) -> Node:
        """Return the variable that determines the property `name` of `owner`.

        It is created on first use, so that run-time configurations need to assign only variables.
        """
        if owner.tag == "Variable" and name == "Value":
            return owner
        package = self.properties.package
        label = f"{owner.get('ObjectName')}.{name}"
        full_name = f"{NAMESPACE}::{label}"
        if full_name in self._variables:
            return self._variables[full_name]
        override = owner.find_named("PropertyValue", name)
        saved_value = ""
        if override:
            saved_value = override.text
        elif name == "ConnectionString":
            saved_value = next(
                (node.attributes[name] for node in owner.walk() if name in node.attributes), ""
            )
        is_server = owner.get("CreationName").partition(":")[0].upper() in SERVER_KINDS
        is_secret = is_server and name.endswith(("Password", "ConnectionString"))
        attributes = {"Namespace": NAMESPACE, "ObjectName": label, "Sensitive": str(is_secret)}
        variable = Node("Variable", attributes, owner.location)
        self._variables[full_name] = variable
        variable.nodes.append(Node("VariableValue", {"DataType": "8"}, owner.location, saved_value))
        if not package.get_children("Variables"):
            package.nodes.append(Node("Variables", {}, package.location))
        package.get_children("Variables")[0].nodes.append(variable)
        if not owner.has_named("PropertyExpression", name):
            owner.set_named("PropertyExpression", name, f"@[{full_name}]")
        return variable
