"""The reader for the Execute Package task."""

from packtrain.errors import format_unknown_name
from packtrain_ssis.control_flow.tasks.common_settings import get_file_validation_delay
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    create_expression,
    format_operand,
    get_package_name,
    omit_defaults,
)

_FETCHED_FILE_VARIABLE = "Fetched::file"


def read_call(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Execute Package task `node`, whose child is in the project, a file or msdb."""
    data = node.require_child("ObjectData", "ExecutePackageTask")
    # The password only decrypts sensitive values, which packtrain reads from parameters instead.
    data.ignore("PackageID", "VersionID", "PackagePassword", "EncryptedData")
    node.ignore_properties("PackagePassword")

    def get_child_text(tag: str, default: str = "") -> str:
        child = data.find_child(tag)
        return child.text.strip() if child else default

    name = context.get_setting(node, "PackageName", get_child_text("PackageName"))
    name = context.get_setting(node, "PackageNameFromProjectReference", name)
    reference = context.get_constant(node, "Connection", get_child_text("Connection"))
    out_of_process = context.get_constant(
        node, "ExecuteOutOfProcess", get_child_text("ExecuteOutOfProcess", "False")
    )
    executor = (
        {"executor": "process"} if data.parse_flag("ExecuteOutOfProcess", out_of_process) else {}
    )
    if data.parse_flag("UseProjectReference", get_child_text("UseProjectReference", "False")):
        call = {
            "name": _resolve_project_package(name, data, context),
            "parameters": _read_bindings(data, context),
        }
        return {"package": omit_defaults(call) | executor}
    data.ignore("ParameterAssignment")  # SSIS applies bindings only to a project reference.
    manager = context.get_manager(reference, "FILE", "OLEDB")
    if manager.kind == "FILE":
        file = context.get_connection_string(manager)
        context.diagnostics.child_files.append(file)
        return get_file_validation_delay(context) | {"package": {"file": file, **executor}}
    return {
        "sequence": {"tasks": _create_msdb_tasks(manager.name, name, executor)},
        "variables": {_FETCHED_FILE_VARIABLE: ""},
    }


def _create_msdb_tasks(connection: str, name: Setting, executor: RawSettings) -> RawSettings:
    """Return the tasks that fetch the package `name` from msdb on `connection`, and run it."""
    return {
        "Fetch": {
            "ssis.fetch": {
                "connection": connection,
                "package": name,
                "into": _FETCHED_FILE_VARIABLE,
            }
        },
        "Run": {
            "after": ["Fetch"],
            "delay_validation": True,
            "package": {"file": create_expression(f"@[{_FETCHED_FILE_VARIABLE}]"), **executor},
        },
    }


def _resolve_project_package(name: Setting, data: Node, context: TranslationContext) -> Setting:
    """Return the child package for `name`, and record it. An expression can select any package."""
    if not isinstance(name, str):
        context.diagnostics.children.update(context.packages.values())
        return create_expression(f'REPLACE({format_operand(name)}, ".dtsx", "")')
    requested_name = get_package_name(name)
    exact_name = context.packages.get(requested_name.casefold())
    if not exact_name:
        hint = format_unknown_name("package", requested_name, context.packages.values())
        raise UnsupportedError("missing child package", hint)
    context.diagnostics.children.add(exact_name)
    return exact_name


def _read_bindings(data: Node, context: TranslationContext) -> RawSettings:
    bindings = {}
    for binding in data.get_children("ParameterAssignment"):
        parameter = binding.require_child("ParameterName").text.strip().removeprefix("$Package::")
        source = binding.require_child("BindedVariableOrParameterName").text
        bindings[parameter] = context.reference_variable(source, binding)
    return bindings
