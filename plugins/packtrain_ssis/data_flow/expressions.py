"""Translates row expressions, which SSIS saves with lineage ids instead of column names."""

import re

from packtrain.expressions import Kind
from packtrain_ssis.data_flow.column_types import has_special_text_format
from packtrain_ssis.data_flow.component_model import Column, Port, parse_lineage_id
from packtrain_ssis.data_flow.flow_builder import Field, Stream
from packtrain_ssis.translation.context import TranslationContext

_TOKEN = re.compile(
    r"""(?sx) "(?:[^"\\]|\\.)*+" | @\[[^\]]*\] | @[\w@$\#]+
    | (?P<lineage> \#\{.*?\]\} | \#\{[^{}]*\} | \#[0-9]+ )
    | \[(?P<function>\w+)\](?=\s*\()
    | \[(?P<name>[^\[\]]+)\]"""
)
_UNQUOTED_NAME = re.compile(r"(?i)(?!(true|false|null)$|dt_)[a-z_]\w*", re.ASCII)
_TRAILING_CAST = re.compile(r"(?i)\(\s*DT_[\w\s,]+\)[\s(]*$")


def format_reference(name: str) -> str:
    """Return the column `name` as an expression, in brackets if it needs them."""
    return name if _UNQUOTED_NAME.fullmatch(name) else f"[{name}]"


def translate_row_expression(
    element: Column | Port, stream: Stream, context: TranslationContext
) -> str:
    """Return the expression of `element`, with the column names that `stream` uses.

    FriendlyExpression is for display, so it is used only if Expression is empty.
    """
    friendly = element.get_text("FriendlyExpression")
    text = element.get_text("Expression").strip() or friendly.strip()
    if not text:
        raise element.node.create_error(f"'{element.name}' has no expression")

    def rewrite_token(token: re.Match[str]) -> str:
        if token["lineage"]:
            field = stream.find(parse_lineage_id(token["lineage"]), element)
            is_cast = bool(_TRAILING_CAST.search(text, token.start() - 80, token.start()))
            return _format_field(field, is_cast=is_cast)
        if token["name"]:
            matching_fields = [
                field for field in stream.fields.values() if field.column.name == token["name"]
            ]
            return format_reference(matching_fields[-1].name) if matching_fields else token[0]
        return token["function"] or token[0]

    return context.translate_expression(_TOKEN.sub(rewrite_token, text), element.node)


def _format_field(field: Field, *, is_cast: bool) -> str:
    """Return a reference to `field`, with a cast to its SSIS type if that affects the result.

    A flow stores a GUID as text and all date types as one. `is_cast` is true if a cast precedes the
    reference.
    """
    data_type = field.column.type
    needs_date_cast = data_type.kind is Kind.DATE or (
        has_special_text_format(data_type) and not data_type.is_exact
    )
    if data_type.kind is Kind.GUID or (is_cast and needs_date_cast):
        cast = str(data_type).replace("(", ",").removesuffix(")")
        return f"({cast}){format_reference(field.name)}"
    return format_reference(field.name)
