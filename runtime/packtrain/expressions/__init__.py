"""The SSIS expression language: parse, type-check, then evaluate in Python, Arrow or SQL."""

from packtrain.expressions.coercion import (
    DECIMAL_CONTEXT,
    coerce,
    create_narrower,
    freeze,
    infer_type,
    parse_iso_time,
)
from packtrain.expressions.evaluator import Evaluator, compile_evaluator, fold_constants
from packtrain.expressions.expression import Expr
from packtrain.expressions.sql.compiler import compile_sql, get_sql_type
from packtrain.expressions.syntax_tree import Column, Reference, Variable
from packtrain.expressions.typed_tree import Call, Constant, Input, TypedNode, flatten_call_chain
from packtrain.expressions.types import DataType, Family, Kind, find_common_type, parse_type
lazy from packtrain.expressions.casts import cast

__all__ = [
    "DECIMAL_CONTEXT",
    "Call",
    "Column",
    "Constant",
    "DataType",
    "Evaluator",
    "Expr",
    "Family",
    "Input",
    "Kind",
    "Reference",
    "TypedNode",
    "Variable",
    "cast",
    "coerce",
    "compile_evaluator",
    "compile_sql",
    "create_narrower",
    "find_common_type",
    "flatten_call_chain",
    "fold_constants",
    "freeze",
    "get_sql_type",
    "infer_type",
    "parse_iso_time",
    "parse_type",
]
