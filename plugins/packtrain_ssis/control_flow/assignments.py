"""Expressions that assign a variable or property, with SSIS's implicit casts made explicit."""

import re

from packtrain.errors import ExpressionError
from packtrain.expressions import DataType, Expr, Family, Variable, parse_type
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext, filter_variables
from packtrain_ssis.translation.output_values import Expression, RawSettings, create_expression

_ASSIGNMENT = re.compile(r"(?s)\s*@(?:\[([^\]]+)\]|([^\s:=]+))\s*:?=(?!=)(.*)")
_CASTS = {
    "string": "DT_WSTR, 4000",
    "int": "DT_I8",
    "float": "DT_R8",
    "decimal": "DT_NUMERIC, 38, 10",
    "bool": "DT_BOOL",
}


def read_assignment(text: str, node: Node, context: TranslationContext) -> RawSettings:
    """Return the assignment `text` of `node` as `{variable: expression}`.

    The result is empty if the assignment has no effect.
    """
    match = _ASSIGNMENT.fullmatch(text)
    if not match:
        if text.strip():
            context.translate_expression(text, node)
            context.warn(f"'{text.strip()}' assigns nothing", node)
        return {}
    name = match[1] or match[2]
    expression = context.translate_expression(match[3], node)
    if not context.is_assignable(name, node):
        return {}
    target_type = context.get_declaration(name).get("type", "object")
    return {context.resolve_variable(name): cast_to(target_type, expression, context)}


def cast_to(type_name: str, expression: str, context: TranslationContext) -> str:
    """Return `expression` with a cast to `type_name`, if it needs one.

    SSIS casts a result to the type of its target, whereas packtrain rejects a lossy assignment.
    """
    if _needs_cast(_infer_type(expression, context), parse_type(type_name)):
        return f"({_CASTS.get(type_name, type_name)})({expression})"
    return expression


def read_boolean_setting(
    owner: Node, name: str, saved_value: str, context: TranslationContext
) -> bool | Expression:
    """Return the Boolean property `name` of `owner`: its expression, or else `saved_value`."""
    value = context.get_setting(owner, name, saved_value or "False")
    if isinstance(value, str):
        return owner.parse_flag(name, value)
    return create_expression(cast_to("bool", value["expr"], context))


def _needs_cast(source_type: DataType | None, target_type: DataType) -> bool:
    if source_type is None or Family.OBJECT in (source_type.family, target_type.family):
        return False
    return source_type.family is not target_type.family or (
        target_type.is_integer and not source_type.is_integer
    )


def _infer_type(text: str, context: TranslationContext) -> DataType | None:
    """Return the type of the expression `text`, or None if it cannot be determined."""
    expression = Expr(text)
    try:
        types = [
            parse_type(context.get_declaration(_format_variable(reference))["type"])
            for reference in filter_variables(expression.references)
        ]
        return expression.check(types).type
    except KeyError, ValueError, ExpressionError:  # Validation reports an invalid expression.
        return None


def _format_variable(reference: Variable) -> str:
    return f"{reference.namespace}::{reference.name}" if reference.namespace else reference.name
