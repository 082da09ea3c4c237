"""Readers for the settings that several task types share."""

from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings, Setting

SOURCE_TYPES = {"DirectInput": "text", "FileConnection": "file", "Variable": "variable"}


def get_file_path(reference: str, context: TranslationContext) -> Setting:
    """Return the path of the file connection manager `reference`."""
    manager = context.get_manager(reference, "FILE", "FLATFILE")
    if manager.kind == "FLATFILE":
        context.diagnostics.path_only_managers.add(manager.name)
    return context.get_connection_string(manager)


def resolve_path(
    reference: str, is_variable: bool, node: Node, context: TranslationContext
) -> Setting:
    """Return the path in `reference`: a variable if `is_variable`, else a connection manager."""
    return (
        context.reference_variable(reference, node)
        if is_variable
        else get_file_path(reference, context)
    )


def resolve_output_variable(name: str, node: Node, context: TranslationContext) -> str:
    """Return the variable that receives a mandatory output that `node` binds to `name`.

    That is a generated, unread variable if SSIS would ignore an assignment to `name`.
    """
    if context.is_assignable(name, node):
        return context.resolve_variable(name)
    unused_name = f"Unused::{context.resolve_variable(name).rpartition('::')[2]}"
    context.diagnostics.variables[unused_name] = {"type": context.get_declaration(name)["type"]}
    return unused_name


def get_file_validation_delay(context: TranslationContext) -> RawSettings:
    """Return `delay_validation` if an earlier task could create this task's files.

    SSIS reports a missing file only when the task needs it.
    """
    return {"delay_validation": True} if context.has_predecessor else {}


def read_timeout(node: Node, data: Node, context: TranslationContext) -> RawSettings:
    """Return the `timeout` key for the task `node` with the settings `data`, or `{}` if it is 0."""
    timeout = context.get_setting(node, "TimeOut", data.get("TimeOut", "0"))
    seconds = node.parse_integer("TimeOut", timeout) if isinstance(timeout, str) else timeout
    return {"timeout": seconds} if seconds else {}
