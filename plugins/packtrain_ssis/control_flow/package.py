"""Translates a `.dtsx` document into the raw settings of a package."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from packtrain_ssis.control_flow.connections import read_manager
from packtrain_ssis.control_flow.declarations import read_package_parameters, read_value
from packtrain_ssis.control_flow.executables import (
    append_forced_failure,
    read_common,
    read_disabled,
    read_forced_result,
    read_handlers,
    read_tasks,
)
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    create_expression,
    format_operand,
    omit_defaults,
)

SUPPORTED_FORMATS = ("6", "8")
_CHECKPOINT_USAGE = {"0": "never", "1": "if_exists", "2": "always"}
_IGNORED_PROPERTIES = (
    "CreationDate", "CreatorName", "CreatorComputerName", "LastModifiedProductVersion",
    "PackageType", "VersionBuild", "VersionMajor", "VersionMinor", "VersionGUID",
    "VersionComments", "ProtectionLevel", "PackagePriorityClass", "LogProviders", "EnableDump",
    "DumpOnAnyError", "DumpDescriptor", "CheckSignatureOnLoad", "UpdateObjects", "Signature",
    "PackageVariables", "PackageVariable", "OfflineMode", "TargetServerVersion",
    "PasswordVerifier", "PackagePassword", "FailPackageOnFailure", "FailParentOnFailure",
)  # fmt: skip


def _create_text_reader(attribute: str) -> Callable[[Node], Any]:
    return lambda root: root.get(attribute)


def _create_integer_reader(attribute: str, default: int = 0) -> Callable[[Node], Any]:
    return lambda root: {"type": "DT_I4", "value": root.get_integer(attribute, default)}


_CONSTANT_SYSTEM_VARIABLES: Mapping[str, Callable[[Node], Any]] = {
    **{
        name: _create_text_reader(name)
        for name in ("VersionGUID", "VersionComments", "CreatorName", "CreatorComputerName")
    },
    **{
        name: _create_integer_reader(name)
        for name in ("VersionMajor", "VersionMinor", "VersionBuild")
    },
    "LocaleID": _create_integer_reader("LocaleID", 1033),
    "LocaleId": _create_integer_reader("LocaleID", 1033),
    "CreationDate": lambda root: {
        "type": "DT_DATE",
        "value": read_value(root.get("CreationDate"), "DT_DATE", root),
    },
    "LastModifiedProductVersion": _create_text_reader("LastModifiedProductVersion"),
    "ProductVersion": _create_text_reader("LastModifiedProductVersion"),
    "FailedConfigurations": lambda root: "",
    "InteractiveMode": lambda root: False,
    "OfflineMode": lambda root: False,
    "IgnoreConfigurationsOnLoad": lambda root: False,
    "VersionComment": _create_text_reader("VersionComments"),
    "CancelEvent": lambda root: {"type": "DT_I4"},
    "Cancel": lambda root: False,
    "ServerExecutionID": lambda root: 0,
}
"""The system variables that are equal in every run. The engine provides the others."""


def check_format(root: Node) -> None:
    """Raise `UnsupportedError` unless `root` is a package in one of `SUPPORTED_FORMATS`."""
    if root.tag != "Executable":
        raise UnsupportedError("not an SSIS package", f"it begins with <{root.tag}>", root.location)
    version = root.find_named("Property", "PackageFormatVersion")
    if not version or version.text.strip() not in SUPPORTED_FORMATS:
        actual_version = version.text.strip()[:20] if version else "none"
        hint = "only 6 and 8 are read; upgrade it with SSIS 2012 or later"
        raise UnsupportedError(f"unsupported package format {actual_version}", hint, root.location)


def count_executables(root: Node) -> int:
    """Return the number of tasks and containers under `root`, including those in handlers."""
    count = sum(node.tag == "Executable" and "IDREF" not in node.attributes for node in root.walk())
    return count - 1  # The package is an Executable too.


def read_package(
    name: str, root: Node, context: TranslationContext, configuration_tasks: RawSettings
) -> RawSettings:
    """Return the raw settings of the package `name`, whose document is `root`.

    No other task runs or is validated before `configuration_tasks`.
    """
    root.ignore(*_IGNORED_PROPERTIES)
    root.ignore_properties(*_IGNORED_PROPERTIES)
    declared = list(read_package_parameters(root, context))
    nodes = list(root.walk())
    variable_texts = " ".join(text for node in nodes for text in _iterate_variable_texts(node))
    context = replace(
        context.with_parameters("$Package", declared),
        referenced_words=set(re.findall(r"\w+", variable_texts)),
        watches_variables=any(map(_raises_changed_event, nodes)),
        has_log_providers=bool(root.get_children("LogProviders", "LogProvider")),
    )
    context, common = read_common(root, context)
    tasks = read_tasks(root, context)
    if forced := read_forced_result(root, context):
        common["max_errors"] = int(forced == "failure")
    if forced == "failure":
        tasks = append_forced_failure("Tasks", {"sequence": {"tasks": tasks}})
    handlers = read_handlers(root, context)
    if configuration_tasks:
        common["delay_validation"] = True
        tasks = _prepend_configuration(
            configuration_tasks, tasks, handlers.get("handlers", {}), root
        )
    raw_settings = {
        "description": root.get("Description"),
        "display_name": root.get("ObjectName", name),
        "disabled": read_disabled(root, context),
        "max_parallel": _read_max_parallel(root, context),
        "checkpoint": _read_checkpoint(root, context),
        "connections": _read_connections(root, context),
    }
    diagnostics = context.diagnostics
    parameters = {key: declaration for _, key, declaration in declared}
    parameters |= diagnostics.get_parameters("$Package")
    system_variables = {
        f"System::{key}": _CONSTANT_SYSTEM_VARIABLES[key](root)
        for key in sorted(diagnostics.system_variables & _CONSTANT_SYSTEM_VARIABLES.keys())
    }
    variables = system_variables | common.pop("variables", {}) | diagnostics.variables
    raw_settings |= {"parameters": parameters, "variables": variables, **common, "tasks": tasks}
    defaults = {"description": "", "display_name": name, "disabled": False, "max_parallel": 0}
    return omit_defaults(raw_settings, **defaults) | handlers


def _iterate_variable_texts(node: Node) -> Iterator[str]:
    """Yield the text and attribute values of `node` that could reference a variable."""
    if node.tag.casefold().startswith(("property", "binded")):
        yield node.text
    for name, text in node.attributes.items():
        if "Expression" in name or "Var" in name or "::" in text:
            yield text


def _raises_changed_event(node: Node) -> bool:
    is_saved = node.attributes.get("RaiseChangedEvent", "False") not in ("False", "0")
    return is_saved or node.attributes.get("Name") == "RaiseChangedEvent"


def _prepend_configuration(
    configuration_tasks: RawSettings, tasks: RawSettings, handlers: RawSettings, root: Node
) -> RawSettings:
    """Make `configuration_tasks` run first, and return the package's tasks.

    If `handlers` has a `pre_execute` handler, they run at its start, so that it reads the
    configured values and not the saved ones.
    """

    def prepend_to(successors: RawSettings) -> RawSettings:
        if duplicate_names := configuration_tasks.keys() & successors.keys():
            raise root.create_error(
                f"no task may be called '{duplicate_names.pop()}' beside a configuration table"
            )
        for task in successors.values():
            task.setdefault("after", [list(configuration_tasks)[-1]])
        return configuration_tasks | successors

    handler = handlers.get("pre_execute")
    if not handler or "disabled" in handler:
        return prepend_to(tasks)
    for task in configuration_tasks.values():
        task["disabled"] = create_expression("@[System::SourceID] != @[System::PackageID]")
        task["fail_package_on_failure"] = True
    handler["tasks"] = prepend_to(handler.get("tasks", {}))
    return tasks


def _read_max_parallel(root: Node, context: TranslationContext) -> int | Setting:
    """Return MaxConcurrentExecutables, in which -1 selects the default."""
    name = "MaxConcurrentExecutables"
    limit = context.get_setting(root, name, root.get(name, "-1"))
    if isinstance(limit, str):
        return max(root.parse_integer(name, limit), 0)
    default = (os.cpu_count() or 1) + 2
    return create_expression(f"{format_operand(limit)} > 0 ? {format_operand(limit)} : {default}")


def _read_checkpoint(root: Node, context: TranslationContext) -> RawSettings | None:
    file = context.get_setting(root, "CheckpointFileName", root.get("CheckpointFileName"))
    usage = context.get_choice(root, "CheckpointUsage", _CHECKPOINT_USAGE, "0")
    saves = context.get_flag(root, "SaveCheckpoints")
    if usage == "never" and not saves:
        return None
    return omit_defaults({"usage": usage, "file": file, "save": saves}, file="", save=True)


def _read_connections(root: Node, context: TranslationContext) -> RawSettings:
    """Return the connections for the managers in use. Unused managers are not checked."""
    connections = {}
    for name, manager in context.diagnostics.managers.items():
        with context.enter_child(name).collect_blockers(manager.node):
            if connection := read_manager(manager, context):
                connections[name] = connection
            if name in context.diagnostics.path_only_managers:
                manager.node.ignore_all()
    root.ignore("ConnectionManagers")
    return connections
