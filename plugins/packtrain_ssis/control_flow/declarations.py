"""Translates the declarations of variables and parameters."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any, cast

from packtrain.errors import ExpressionError
from packtrain.expressions import Expr, Family, coerce, parse_type
from packtrain_ssis.control_flow.assignments import cast_to
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext, filter_variables
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

VARIANT_TYPES = {
    "0": "object", "1": "object", "2": "DT_I2", "3": "DT_I4", "4": "DT_R4", "5": "float",
    "6": "decimal", "7": "DT_DATE", "8": "string", "11": "bool", "13": "object", "14": "decimal",
    "16": "DT_I1", "17": "DT_UI1", "18": "DT_UI2", "19": "DT_UI4", "20": "int", "21": "DT_UI8",
    "22": "DT_I4", "23": "DT_UI4",
}  # fmt: skip
_DOTNET_TYPES = {
    "3": "bool", "5": "DT_I1", "6": "DT_UI1", "7": "DT_I2", "8": "DT_UI2", "9": "DT_I4",
    "10": "DT_UI4", "11": "int", "12": "DT_UI8", "13": "DT_R4", "14": "float", "15": "decimal",
    "16": "DT_DATE", "18": "string",
}  # fmt: skip
IDENTITY_ATTRIBUTES = ("refId", "DTSID", "ObjectName", "CreationName", "Description")
"""The attributes that every SSIS object has."""
_DATE_FORMATS = ("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%Y/%m/%d", "%Y-%m-%d")
_TIME_FORMATS = ("%I:%M:%S %p", "%H:%M:%S", "%H:%M")
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d\d?|\d{4,})$")  # "1,000" could be one thousand.
_OLE_EPOCH = date(1899, 12, 30)


def read_value(text: str, type_name: str, node: Node, *, is_secret: bool = False) -> Any:
    """Parse `text`, a value saved in `node`, as `type_name`, into a form that YAML preserves.

    If `is_secret` is true, an error message does not quote `text`.
    """
    data_type = parse_type(type_name)
    if data_type.family is Family.TEXT or (data_type.family is Family.OBJECT and text.strip()):
        return text
    text = text.strip()
    if not text:
        return None
    try:
        if data_type.family is Family.BOOLEAN:
            return text == "-1" or coerce(text, data_type)
        if data_type.family is Family.DATE:
            return _parse_timestamp(text).isoformat(" ")
        number = coerce(_DECIMAL_COMMA.sub(r"\1.\2", text), data_type)
    except ExpressionError, ValueError:
        description = "the value" if is_secret else repr(text[:80])
        raise node.create_error(f"{description} is not a valid {data_type}") from None
    return str(number) if isinstance(number, Decimal) else number


def _parse_timestamp(text: str) -> datetime:
    """Parse `text` in any locale's format. A time without a date is on `_OLE_EPOCH`."""
    combined = [f"{day} {time}" for day in _DATE_FORMATS for time in _TIME_FORMATS]
    for pattern in (*_DATE_FORMATS, *combined, *_TIME_FORMATS):
        with suppress(ValueError):
            timestamp = datetime.strptime(text, pattern)
            if pattern in _TIME_FORMATS:
                return datetime.combine(_OLE_EPOCH, timestamp.time())
            return timestamp
    return datetime.fromisoformat(text)


def ignore_identity(node: Node, *other_names: str) -> None:
    """Ignore the identity attributes of `node`, and the properties in `other_names`.

    Overrides are ignored too, because a configuration often lists every property of an object with
    its current value.
    """
    node.ignore(*IDENTITY_ATTRIBUTES, *other_names)
    node.ignore_properties("Description", "ProtectionLevel", *other_names)
    node.remove_named("PropertyValue", "Name")


def get_variable_name(variable: Node) -> str:
    """Return the `Namespace::name` of the `variable` element."""
    return f"{variable.get('Namespace', 'User')}::{variable.get('ObjectName')}"


def read_variables(
    owner: Node, context: TranslationContext
) -> tuple[TranslationContext, RawSettings]:
    """Return the context inside the executable `owner`, and the variables that it declares."""
    nodes = owner.get_children("Variables", "Variable")
    if not nodes:
        return context, {}
    ids = {
        node.get("DTSID").upper(): get_variable_name(node) for node in nodes if node.get("DTSID")
    }
    # Register the names first: an expression may read a variable that is declared later.
    declarations: dict[str, RawSettings] = {get_variable_name(node): {} for node in nodes}
    context = replace(
        context,
        variables=_chain_mappings(ids, context.variables),
        declared=_chain_mappings(declarations, context.declared),
    )
    variables = {}
    for node in nodes:
        with context.collect_blockers(node):
            if _is_broken_and_unused(node, context):
                context.warn(
                    f"{get_variable_name(node)} is left out: it is broken, and nothing reads it",
                    node,
                )
                node.ignore_all()
                continue
            declaration = _read_variable(node, context)
            is_read_only = context.get_flag(node, "ReadOnly") and "expr" not in declaration
            declarations[get_variable_name(node)].update(declaration, is_read_only=is_read_only)
            variables[get_variable_name(node).removeprefix("User::")] = _shorten_declaration(
                declaration, "value"
            )
    return context, variables


def _chain_mappings[T](inner: dict[str, T], outer: Mapping[str, T]) -> Mapping[str, T]:
    return ChainMap(inner, cast(dict[str, T], outer))


def _is_broken_and_unused(node: Node, context: TranslationContext) -> bool:
    """Return whether the variable `node` has an invalid expression and is never referenced.

    SSIS evaluates a variable only when it is read, so such a package runs without an error.
    """
    is_referenced = all(
        word in context.referenced_words for word in re.findall(r"\w+", node.get("ObjectName"))
    )
    if (
        is_referenced
        or node.get("Namespace") == "System"
        or not node.get_flag("EvaluateAsExpression")
    ):
        return False
    try:
        references = filter_variables(Expr(node.get("Expression")).references)
    except ExpressionError:
        return bool(node.get("Expression").strip())
    return any(
        f"{reference.namespace}::{reference.name}" not in context.declared
        for reference in references
        if reference.namespace not in (None, "System")
    )


def _read_variable(node: Node, context: TranslationContext) -> RawSettings:
    ignore_identity(node, "Namespace", "IncludeInDebugDump", "RaiseChangedEvent")
    saved = node.require_child("VariableValue")
    saved.ignore("DataSubType", "Envelope")  # Saved for an empty object.
    type_name = saved.get_choice("DataType", VARIANT_TYPES, "object")
    text = context.get_constant(node, "Expression", node.get("Expression"))
    is_computed = context.get_flag(node, "EvaluateAsExpression")
    if is_computed and text.strip():
        node.ignore_properties("Value", "ParentVariable")  # The expression overrides both.
        return {
            "type": type_name,
            "expr": cast_to(type_name, context.translate_expression(text, node), context),
        }
    value = context.get_setting(node, "Value", saved.text)
    return omit_defaults(
        {
            "type": type_name,
            "value": read_value(value, type_name, node) if isinstance(value, str) else value,
            "from_parent": context.get_constant(node, "ParentVariable").removeprefix("User::"),
            "sensitive": node.get_flag("Sensitive"),
            "description": node.get("Description"),
        },
        sensitive=False,
        from_parent="",
        description="",
    )


def _shorten_declaration(declaration: RawSettings, key: str) -> Any:
    has_short_form = declaration.keys() == {"type", key} and declaration["type"] in (
        "string",
        "bool",
    )
    return (
        declaration[key]
        if has_short_form and not isinstance(declaration[key], dict)
        else declaration
    )


def declare_secret(
    name: str, *, is_required: bool = True, type_name: str = "string"
) -> RawSettings:
    """Return the declaration of a parameter `name` for a value that SSIS encrypted or omitted.

    The value comes from an environment variable. If `is_required`, reading it unset is an error.
    """
    declaration: RawSettings = {"type": type_name, "sensitive": True}
    if is_required:
        declaration["required"] = "if_used"
    declaration["env"] = "SSIS_" + re.sub(r"\W+", "_", name).strip("_").upper()
    return declaration


def read_package_parameters(
    package: Node, context: TranslationContext
) -> Iterator[tuple[str, str, Any]]:
    """Yield `(id, name, declaration)` for each parameter of `package`."""
    for node in package.get_children("PackageParameters", "PackageParameter"):
        with context.collect_blockers(node):
            # Only the SSIS catalog enforces Required.
            node.ignore(*IDENTITY_ATTRIBUTES, "Required", "IncludeInDebugDump")
            saved = node.find_named("Property", "ParameterValue")
            if saved:
                saved.ignore_all()
            name = node.require("ObjectName")
            type_name = node.get_choice("DataType", VARIANT_TYPES, "object")
            text = None
            if not node.get_flag("Sensitive"):
                text = saved.text if saved else ""
            description = node.get("Description")
            declaration = _declare_parameter(name, type_name, text, description, node, context)
            yield node.get("DTSID"), name, declaration


def read_project_parameters(
    root: Node, context: TranslationContext
) -> Iterator[tuple[str, str, Any]]:
    """Yield `(id, name, declaration)` for each parameter in `root`, a `Project.params` document."""
    for node in root.get_children("Parameter"):
        with context.collect_blockers(node):
            properties = {
                child.get("Name"): child.text
                for child in node.get_children("Properties", "Property")
            }
            node.ignore("Properties")
            name = node.require("Name")
            type_name = node.parse_choice(
                "DataType", properties.get("DataType", "18"), _DOTNET_TYPES
            )
            is_secret = node.parse_flag("Sensitive", properties.get("Sensitive", "0"))
            text = None if is_secret else properties.get("Value", "")
            description = properties.get("Description", "").strip()
            declaration = _declare_parameter(name, type_name, text, description, node, context)
            yield properties.get("ID", ""), name, declaration


def _declare_parameter(
    name: str,
    type_name: str,
    text: str | None,
    description: str,
    node: Node,
    context: TranslationContext,
) -> Any:
    """Return a parameter's declaration. `text` is its saved value, or None if it is sensitive."""
    override = node.find_named("PropertyValue", "Value")
    if text is None and not override:
        declaration = declare_secret(name, type_name=type_name)
    else:
        value = read_value(
            override.text if override else text or "", type_name, node, is_secret=not text
        )
        declaration = {"type": type_name, "default": value, "sensitive": text is None}
    raw_settings = omit_defaults(
        {**declaration, "description": description}, sensitive=False, description=""
    )
    return _shorten_declaration(raw_settings, "default")
