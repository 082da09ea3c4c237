"""Translates the properties that tasks, containers and handlers share, and their nesting."""

from dataclasses import replace
from typing import Any

from packtrain.model.base.source_location import LocatedDict
from packtrain.model.package import MAX_NESTING
from packtrain_ssis.control_flow import manual_transactions
from packtrain_ssis.control_flow.assignments import read_boolean_setting
from packtrain_ssis.control_flow.constraints import read_constraints, sort_topologically
from packtrain_ssis.control_flow.declarations import ignore_identity, read_variables
from packtrain_ssis.control_flow.loops import read_for, read_foreach
from packtrain_ssis.control_flow.tasks.common_settings import (
    get_file_validation_delay,
    resolve_output_variable,
)
from packtrain_ssis.control_flow.tasks.registry import get_task_kind, read_action
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.diagnostics import Diagnostics
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    omit_defaults,
    sanitize_name,
)

_EVENTS = {
    "OnError": "error",
    "OnTaskFailed": "task_failed",
    "OnWarning": "warning",
    "OnInformation": "information",
    "OnPreExecute": "pre_execute",
    "OnPostExecute": "post_execute",
}
_TRANSACTIONS = {"0": "not_supported", "1": "supported", "2": "required"}
_ISOLATION = {
    "-1": None,
    "256": "read_uncommitted",
    "4096": "read_committed",
    "65536": "repeatable_read",
    "1048576": "serializable",
}
_FORCED_RESULTS = {"-1": None, "0": "success", "1": "failure", "2": "completion"}
_LOGGING = {"0": "inherit", "1": "enabled", "2": "disabled"}
_ID_VARIABLES = ("SourceID", "TaskID", "PackageID", "SourceParentGUID")
_IGNORED_PROPERTIES = (
    "ExecutableType", "TaskContact", "ThreadHint", "DesignTimeProperties", "ExecutionLocation",
    "ExecutionAddress", "ForcedExecutionValue", "ForceExecValue", "ExecValue", "LockName",
)  # fmt: skip


def attach_location(raw_settings: RawSettings, node: Node) -> RawSettings:
    """Return a copy of `raw_settings` whose errors are reported at the XML line of `node`."""
    result = LocatedDict(node.location)
    result.update(raw_settings)
    return result


def read_common(node: Node, context: TranslationContext) -> tuple[TranslationContext, RawSettings]:
    """Return the context inside `node`, and the settings that every type of executable has.

    `node` is a package, container, task or handler.
    """
    ignore_identity(node, *_IGNORED_PROPERTIES)
    locale = node.get_integer("LocaleID", -1)
    if locale > 0:
        context = replace(context, locale=locale)
    context, variables = read_variables(node, context)
    transaction = context.get_choice(node, "TransactionOption", _TRANSACTIONS, "1")
    isolation_level = context.get_constant(node, "IsolationLevel", node.get("ISOLevel", "1048576"))
    max_errors = context.get_setting(node, "MaximumErrorCount", node.get("MaxErrorCount", "1"))
    raw_settings: RawSettings = {}
    if "SourceDescription" in context.referenced_words:
        raw_settings["description"] = node.get("Description")
    if any(name in context.referenced_words for name in _ID_VARIABLES):
        raw_settings["id"] = node.get("DTSID")
    raw_settings["delay_validation"] = context.get_flag(node, "DelayValidation")
    raw_settings["transaction"] = transaction
    if transaction == "required":
        raw_settings["isolation"] = node.parse_choice("ISOLevel", isolation_level, _ISOLATION)
    if isinstance(max_errors, str):
        raw_settings["max_errors"] = node.parse_integer("MaximumErrorCount", max_errors)
    else:
        raw_settings["max_errors"] = max_errors
    raw_settings["logging"] = _read_logging_mode(node, context)
    raw_settings["variables"] = variables
    defaults = {"transaction": "supported", "max_errors": 1, "logging": "inherit"}
    return context, omit_defaults(raw_settings, delay_validation=False, **defaults)


def _read_logging_mode(node: Node, context: TranslationContext) -> str:
    """Return the `logging` value of `node`, and ignore its event and column filters.

    Every log provider maps to the run's single log, which records all events and columns.
    """
    options = node.find_child("LoggingOptions")
    node.ignore("LoggingOptions")
    mode = context.get_constant(
        node, "LoggingMode", options.get("LoggingMode", "0") if options else "0"
    )
    return (
        node.parse_choice("LoggingMode", mode, _LOGGING) if context.has_log_providers else "inherit"
    )


def read_forced_result(node: Node, context: TranslationContext) -> str | None:
    """Return the outcome that ForceExecutionResult forces on `node`, or None."""
    return context.get_choice(node, "ForceExecutionResult", _FORCED_RESULTS, "-1")


def append_forced_failure(name: str, task: RawSettings) -> RawSettings:
    """Return `task`, called `name`, and a successor that fails after `task` has committed."""
    after = [{"task": name, "outcome": "completion"}]
    failure = {"after": after, "fail": "ForceExecutionResult is Failure"}
    return {name: task, f"{name} is forced to fail": failure}


def read_disabled(node: Node, context: TranslationContext) -> bool | Setting:
    """Return the Disable property of `node`, as a Boolean or an expression."""
    return read_boolean_setting(node, "Disable", node.get("Disabled"), context)


def read_tasks(container: Node, context: TranslationContext) -> RawSettings:
    """Return the tasks in `container` by name, in dependency order."""
    if context.path.count("/") > 2 * MAX_NESTING:
        raise container.create_error(f"containers nest at most {MAX_NESTING} deep")
    nodes = container.get_children("Executables", "Executable")
    names = [sanitize_name(node.get("ObjectName")) for node in nodes]
    if len(set(names)) < len(names):
        raise container.create_error("two tasks in the container have the same name")
    forced_results = {}
    for name, node in zip(names, nodes, strict=True):
        if read_disabled(node, context) is not True and (
            result := read_forced_result(node, context)
        ):
            forced_results[name] = result
    references = {node.get("refId"): name for name, node in zip(names, nodes, strict=True)}
    edges = read_constraints(container, references, forced_results, context)
    tasks = {}
    for name, node in zip(names, nodes, strict=True):
        child_context = replace(
            context.enter_child(name), has_predecessor=context.has_predecessor or name in edges
        )
        task: RawSettings = {"sequence": {}}  # The placeholder for a rejected task.
        with child_context.collect_blockers(node):
            task = _read_task(name, node, forced_results.get(name), child_context)
        tasks[name] = attach_location(edges.get(name, {}) | task, node)
    return sort_topologically(manual_transactions.group_transactions(tasks))


def _read_task(
    name: str, node: Node, forced: str | None, context: TranslationContext
) -> RawSettings:
    disabled = read_disabled(node, context)
    if disabled is True:
        return {"disabled": True} | _read_disabled_task(name, node, context)
    return _read_enabled_task(name, node, disabled, forced, context)


def _read_disabled_task(name: str, node: Node, context: TranslationContext) -> RawSettings:
    """Return a placeholder for the disabled task `node`, which never causes a blocker.

    During `ssis convert`, return the translated task instead if it is valid.
    """
    node.ignore_all()
    if context.can_keep_disabled:
        isolated_context = replace(context, diagnostics=Diagnostics())
        node_copy = node.copy()
        with isolated_context.collect_blockers(node_copy):
            node_copy.ignore("Disabled")
            task = _read_enabled_task(name, node_copy, False, None, isolated_context)
        if not isolated_context.diagnostics.blockers and context.can_keep_disabled(task):
            return task
    return {"description": f"{get_task_kind(node)}, left out", "sequence": {}}


def _read_enabled_task(
    name: str, node: Node, disabled: bool | Setting, forced: str | None, context: TranslationContext
) -> RawSettings:
    context, common = read_common(node, context)
    if name != node.get("ObjectName"):
        common["display_name"] = node.get("ObjectName")
    action = _read_container(node, context) or read_action(node, context)
    _bind_execution_value(node, action, context)
    variables = (
        common.get("variables", {})
        | _read_task_system_variables(node, context)
        | action.pop("variables", {})
    )
    if forced == "failure":
        action = {"sequence": {"tasks": append_forced_failure(name, action)}}
    can_fail = forced in (None, "failure")
    options = {
        "disabled": disabled,
        "fail_package_on_failure": context.get_flag(node, "FailPackageOnFailure") and can_fail,
        "fail_parent_on_failure": context.get_flag(node, "FailParentOnFailure") and can_fail,
        "variables": variables,
    }
    set_options = {key: value for key, value in options.items() if value}
    return common | set_options | action | read_handlers(node, context)


def _bind_execution_value(node: Node, action: RawSettings, context: TranslationContext) -> None:
    """Bind ExecValueVariable to the `row_count` of `action`. Only Execute SQL supports it."""
    variable = node.get("ExecValueVariable")
    if variable.strip("{0-}") in ("", "<none>"):
        return
    if "sql" not in action or node.get_flag("ForceExecValue"):
        raise UnsupportedError("unsupported property ExecValueVariable", variable, node.location)
    action["sql"]["row_count"] = resolve_output_variable(variable, node, context)


def _read_task_system_variables(node: Node, context: TranslationContext) -> RawSettings:
    """Declare the referenced per-task system variables that the engine does not provide."""
    option = node.get("TransactionOption", "1")
    values = {
        "CreationName": node.get("CreationName"),
        "TaskTransactionOption": {"type": "DT_I4", "value": option},
    }
    return {
        f"System::{name}": value
        for name, value in values.items()
        if name in context.referenced_words
    }


def _read_container(node: Node, context: TranslationContext) -> RawSettings | None:
    """Return the settings of the container `node`, or None if it is not a container."""
    match get_task_kind(node).upper():
        case "SEQUENCE":
            return {"sequence": omit_defaults({"tasks": read_tasks(node, context)})}
        case "FORLOOP":
            key = "for"
            read_loop = read_for
        case "FOREACHLOOP":
            key = "foreach"
            read_loop = read_foreach
        case _:
            return None
    loop: RawSettings = {}
    try:
        loop = read_loop(node, context)
    except UnsupportedError as error:  # Continue, to report the blockers of its tasks too.
        node.ignore("ForEachEnumerator", "ForEachVariableMappings")
        context.add_blocker(error, node)
    tasks = read_tasks(node, replace(context, has_predecessor=True))
    delay = get_file_validation_delay(context) if "files" in loop else {}
    return delay | {key: loop | {"tasks": tasks}}


def read_handlers(owner: Node, context: TranslationContext) -> RawSettings:
    """Return `{"handlers": ...}` for the event handlers of `owner`, or `{}` if it has none."""
    if context.get_flag(owner, "DisableEventHandlers"):
        owner.ignore("EventHandlers")
        return {}
    handlers: dict[str, Any] = {}
    for node in owner.get_children("EventHandlers", "EventHandler"):
        event = node.get("EventName")
        if event == "OnVariableValueChanged" and not context.watches_variables:
            node.ignore_all()  # No variable raises this event.
            continue
        child_context = replace(context.enter_child(event), has_predecessor=True)
        with child_context.collect_blockers(node):
            if handler := _read_handler(node, child_context):
                if event not in _EVENTS:
                    raise UnsupportedError(f"unsupported event handler {event}", "", node.location)
                handlers[_EVENTS[event]] = attach_location(handler, node)
    return omit_defaults({"handlers": handlers})


def _read_handler(node: Node, context: TranslationContext) -> RawSettings | None:
    """Return the handler `node`, or None if it has no effect, like the designer's empty ones."""
    node.ignore("EventID")
    disabled = read_disabled(node, context)
    if disabled is True:
        node.ignore_all()
        return None
    context, handler = read_common(node, context)
    propagates = handler.get("variables", {}).pop("System::Propagate", True)
    tasks = read_tasks(node, context)
    if isinstance(propagates, dict):
        propagates = propagates.get("value", propagates)
    if isinstance(propagates, dict):  # An expression, to evaluate after the handler's tasks.
        after = [{"task": "Tasks", "outcome": "completion"}]
        expression = propagates.get("expr", "FALSE")
        propagates = True
        tasks = {
            "Tasks": {"sequence": {"tasks": tasks}},
            "Propagate": {"after": after, "set": {"System::Propagate": expression}},
        }
    if read_forced_result(node, context) == "failure":
        tasks = append_forced_failure("Tasks", {"sequence": {"tasks": tasks}})
    if all(task.get("disabled") is True for task in tasks.values()) and propagates:
        return None
    raw_settings = {**handler, "disabled": disabled, "propagate": propagates, "tasks": tasks}
    return omit_defaults(raw_settings, disabled=False, propagate=True) | read_handlers(
        node, context
    )
