"""Compiles an expression to its operators' Arrow kernels, so that DuckDB need not start."""

from collections.abc import Callable, Mapping
from datetime import date
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import Call, Constant, DataType, Family, Input, Kind, TypedNode, types
from packtrain.expressions.arrow.compute import Values
from packtrain.expressions.nanoseconds import get_nanosecond
from packtrain_flow.files import to_arrow_type
from packtrain_sql.arrow.scalars import (
    make_null_scalar,
    to_bool_scalar,
    to_float_scalar,
    to_int_scalar,
    to_string_scalar,
)

type _Columns = Mapping[int, pa.Array]
type ArrowEvaluator = Callable[[_Columns], Values]
"""Takes columns by reference index, whose dates are in Python's range and have no nanoseconds.

It returns the results of the Python evaluator, or raises `ArrowException`. That is
`ArrowNotImplementedError` if it would fail for any other rows too.
"""

_MAX_DEPTH = 100
_SUPPORTED_FAMILIES = (Family.NUMBER, Family.TEXT, Family.BOOLEAN, Family.DATE)
_SCALAR_BUILDERS: frozendict[type, Callable[[Any], pa.Scalar]] = frozendict(
    {bool: to_bool_scalar, int: to_int_scalar, float: to_float_scalar, str: to_string_scalar}
)


class _ArrowCompute:
    """Implements the `Compute` protocol of the kernels."""

    def __call__(self, function_name: str, /, *arguments: Any, **options: Any) -> Values:
        return getattr(pc, function_name)(*map(_to_values, arguments), **options)

    def cast(self, values: Values, target: DataType) -> Values:
        return values.cast(_get_value_type(target))

    def require(self, condition: Values) -> None:
        if not pc.all(_to_values(condition), min_count=0).as_py():
            raise pa.ArrowInvalid("the kernel does not support a value")

    def get_constant(self, values: Values, minimum: int | None = None) -> Any:
        if not isinstance(values, pa.Scalar):
            raise pa.ArrowNotImplementedError("the kernel requires a constant")
        value = values.as_py()
        self.require(value is not None and (minimum is None or value >= minimum))
        return value


class _Branch:
    """An argument of a lazy call, such as `a / b` in `b == 0 ? 0 : a / b`."""

    def __init__(self, evaluate: ArrowEvaluator) -> None:
        self._evaluate = evaluate
        self._masks_inputs = False

    def evaluate(self, columns: _Columns, is_used: Values) -> Values:
        """After a first error, the inputs are NULL in the rows where `is_used` is not true."""
        if not self._masks_inputs:
            try:
                return self._evaluate(columns)
            except pa.ArrowInvalid:
                self._masks_inputs = True
        masked_columns = {
            index: pc.if_else(is_used, column, make_null_scalar(column.type))
            for index, column in columns.items()
        }
        return self._evaluate(masked_columns)


def compile_arrow(node: TypedNode, depth: int = 0) -> ArrowEvaluator | None:
    """Return an evaluator of `node`, or None if it has an unsupported operation or is too deep."""
    if depth > _MAX_DEPTH or not _is_supported(node.type):
        return None
    value_type = _get_value_type(node.type)
    if isinstance(node, Input):
        return lambda columns: _cast_values(columns[node.index], value_type)
    if isinstance(node, Constant):
        scalar = _build_constant(node.value, value_type)
        return None if scalar is None else lambda _: scalar
    evaluators = []
    for argument in node.arguments:
        evaluator = compile_arrow(argument, depth + 1)
        if evaluator is None:
            return None
        evaluators.append(evaluator)
    return _compile_call(node, evaluators)


def _compile_call(call: Call, evaluators: list[ArrowEvaluator]) -> ArrowEvaluator | None:
    kernel = call.kernel
    if kernel is None or (call.type.kind is Kind.R4 and not call.lazy):
        return None
    if all(isinstance(argument, Constant) for argument in call.arguments):
        return None  # constant folding left this call because it raises an error
    compute = _ArrowCompute()
    value_type = _get_value_type(call.type)
    branches = list(map(_Branch, evaluators[1:]))

    def evaluate_lazily(columns: _Columns) -> Values:
        other_arguments = (partial(branch.evaluate, columns) for branch in branches)
        return kernel(compute, evaluators[0](columns), *other_arguments)

    def evaluate_eagerly(columns: _Columns) -> Values:
        arguments = (evaluate(columns) for evaluate in evaluators)
        values = _cast_values(kernel(compute, *arguments), value_type)
        if not call.type.is_float:
            return values
        compute.require(pc.is_finite(values))
        return pc.add(values, to_float_scalar(0))  # turns -0.0 into 0.0, as Python's evaluator does

    return evaluate_lazily if call.lazy else evaluate_eagerly


def _is_supported(data_type: DataType) -> bool:
    is_unbounded = data_type.is_exact and data_type.scale is None
    has_offset = data_type.kind is Kind.DBTIMESTAMPOFFSET
    return data_type.family in _SUPPORTED_FAMILIES and not is_unbounded and not has_offset


def _get_value_type(data_type: DataType) -> pa.DataType:
    if data_type.is_exact and sum(data_type.digits) > types.MAX_PRECISION:
        return pa.decimal256(data_type.precision, data_type.scale)
    return to_arrow_type(data_type.drop_nanoseconds())


def _cast_values(values: Values, value_type: pa.DataType) -> Values:
    return values if values.type == value_type else values.cast(value_type)


def _to_values(argument: Any) -> Values:
    build_scalar = _SCALAR_BUILDERS.get(type(argument))
    return build_scalar(argument) if build_scalar else argument


def _build_constant(value: Any, value_type: pa.DataType) -> pa.Scalar | None:
    """Return `value` as a scalar of `value_type`, or None if that cannot represent it."""
    if value is None:
        return make_null_scalar(value_type)
    if isinstance(value, date) and (get_nanosecond(value) or getattr(value, "tzinfo", None)):
        return None
    try:
        if isinstance(value, float):
            return to_float_scalar(value).cast(value_type)
        text = format(value, "f" if pa.types.is_decimal(value_type) else "")
        return to_string_scalar(text).cast(value_type)
    except pa.ArrowInvalid, UnicodeError:
        return None
