"""Translates the settings of For and Foreach loops. `executables` translates their tasks."""

from collections.abc import Callable, Mapping
from typing import Any

from packtrain_ssis.control_flow.assignments import read_assignment
from packtrain_ssis.control_flow.declarations import (
    IDENTITY_ATTRIBUTES,
    VARIANT_TYPES,
    ignore_identity,
    read_value,
)
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings, concatenate, omit_defaults

_FILE_PARTS = {"0": "path", "1": "name", "2": "stem"}
_ADO_ENUMERATION_TYPES = {
    "EnumerateRowsInFirstTable": True,
    "EnumerateAllRows": True,
    "2": True,
    "1": True,
}


def read_for(node: Node, context: TranslationContext) -> RawSettings:
    """Return the `init`, `while` and `step` of the For loop `node`."""
    node.ignore("MaxConcurrent")  # SSIS always uses 1.
    init = context.get_constant(node, "InitExpression", node.get("InitExpression"))
    condition = context.get_constant(node, "EvalExpression", node.get("EvalExpression"))
    step = context.get_constant(node, "AssignExpression", node.get("AssignExpression"))
    return omit_defaults(
        {
            "init": read_assignment(init, node, context),
            "while": context.translate_expression(condition, node),
            "step": read_assignment(step, node, context),
        }
    )


def read_foreach(node: Node, context: TranslationContext) -> RawSettings:
    """Return the item source and the variable mappings of the Foreach loop `node`."""
    node.ignore("MaxConcurrent")
    enumerator = node.require_child("ForEachEnumerator")
    ignore_identity(enumerator)
    data = enumerator.require_child("ObjectData")
    if len(data.nodes) != 1 or data.nodes[0].tag not in _ENUMERATORS:
        kind = enumerator.get("CreationName").partition(",")[0]
        raise UnsupportedError(f"unsupported enumerator {kind}", "", enumerator.location)
    read_enumerator = _ENUMERATORS[data.nodes[0].tag]
    loop = read_enumerator(data.nodes[0].mark_read(), enumerator, context)
    part = loop.pop("part", None)
    into = {}
    for mapping in node.get_children("ForEachVariableMappings", "ForEachVariableMapping"):
        mapping.ignore(*IDENTITY_ATTRIBUTES)
        name = mapping.require("VariableName")
        index = mapping.get_integer("ValueIndex")
        if part and index:
            raise mapping.create_error(f"a file has only the index 0, not {index}")
        if context.is_assignable(name, mapping):
            into[context.resolve_variable(name)] = part or index
    return loop | omit_defaults({"into": into})


def _read_file_enumerator(data: Node, enumerator: Node, context: TranslationContext) -> RawSettings:
    saved = {name: node for node in data.get_children("FEFEProperty") for name in node.attributes}

    def get_saved_value(name: str, default: str) -> str:
        return saved[name].get(name) if name in saved else default

    directory = context.get_setting(enumerator, "Directory", get_saved_value("Folder", ""))
    if not directory:
        raise data.create_error("the enumerator's property Directory is empty")
    pattern = context.get_setting(enumerator, "FileSpec", get_saved_value("FileSpec", "")) or "*.*"
    is_recursive = data.parse_flag(
        "Recurse", context.get_constant(enumerator, "Recurse", get_saved_value("Recurse", "0"))
    )
    name_format = context.get_constant(
        enumerator, "FileNameRetrieval", get_saved_value("FileNameRetrievalType", "0")
    )
    if isinstance(directory, str):
        directory = directory.rstrip("\\")
    return {
        "files": concatenate(directory, "\\**\\" if is_recursive else "\\", pattern),
        "part": data.parse_choice("FileNameRetrievalType", name_format, _FILE_PARTS),
    }


def _read_item_enumerator(data: Node, enumerator: Node, context: TranslationContext) -> RawSettings:
    def read_item_value(node: Node) -> Any:
        return read_value(node.get("Value"), node.get_choice("Type", VARIANT_TYPES, "string"), node)

    rows = [
        list(map(read_item_value, item.get_children("FEIEItemValue")))
        for item in data.get_children("FEIEItem")
    ]
    return {"items": rows, "if_empty": "ignore"}


def _read_ado_enumerator(data: Node, enumerator: Node, context: TranslationContext) -> RawSettings:
    data.get_choice("EnumType", _ADO_ENUMERATION_TYPES, True)
    return {"rows": context.resolve_variable(data.require("VarName")), "if_empty": "ignore"}


def _read_variable_enumerator(
    data: Node, enumerator: Node, context: TranslationContext
) -> RawSettings:
    return {
        "items": context.reference_variable(data.require("VariableName"), data),
        "if_empty": "ignore",
    }


_ENUMERATORS: Mapping[str, Callable[[Node, Node, TranslationContext], RawSettings]] = {
    "ForEachFileEnumeratorProperties": _read_file_enumerator,
    "FEIEItems": _read_item_enumerator,
    "FEEADO": _read_ado_enumerator,
    "FEEFVE": _read_variable_enumerator,
}
