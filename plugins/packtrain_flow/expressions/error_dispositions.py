"""Separates a formula's truncations from its other errors, since each has its own disposition."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Family, types
from packtrain.expressions.casts import cast, get_fraction_digits
from packtrain.expressions.functions import text
from packtrain.expressions.typed_tree import Constant, TypedNode, flatten_call_chain
from packtrain_flow.conversion.array_builders import (
    NULL_TEXT,
    join_text,
    merge_reasons,
    nullify_errors,
    nullify_unless,
)
from packtrain_flow.conversion.to_text import format_values
from packtrain_flow.data.type_conversion import ColumnConversion, convert_columns
from packtrain_flow.expressions.evaluator import BatchEvaluator, BoundFormula
from packtrain_flow.files import ErrorPolicy
from packtrain_flow.files.handling import can_only_truncate
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar


class FormulaErrors(NamedTuple):
    """The errors of one category that a formula raised in a batch."""

    reasons: pa.Array | None
    """One entry for each row, which is NULL for a row without such an error."""
    disposition: str
    is_truncation: bool = False


class PolicyFormula:
    """Evaluates `formula` with `evaluator`, and assigns its errors the dispositions of `policy`."""

    def __init__(
        self, formula: BoundFormula, policy: ErrorPolicy, evaluator: BatchEvaluator
    ) -> None:
        self.type = formula.type
        self.is_secret = formula.is_secret
        self.policy = policy
        self._evaluator = evaluator
        self._truncating_formula = formula._replace(tree=_make_casts_truncate(formula.tree))
        self._formula = self._truncating_formula if policy.truncates else formula

    def evaluate(self, rows: pa.RecordBatch) -> tuple[pa.Array, list[FormulaErrors]]:
        """Return the formula's values for `rows`, which are NULL where it fails, and its errors."""
        values, reasons = self._evaluator.evaluate(self._formula, rows)
        if reasons is None:
            return values, []
        errors = self._classify_errors(reasons, rows)
        if self.is_secret:
            errors = list(map(_mask_reasons, errors))
        return values, errors

    def convert(
        self, values: pa.Array, conversion: ColumnConversion
    ) -> tuple[pa.Array, list[FormulaErrors]]:
        """Apply `conversion` to the formula's `values`. Return the result and its errors."""
        rows = pa.record_batch({conversion.source_name: values})
        columns, row_errors = convert_columns(rows, [conversion])
        target_type = conversion.target_type
        disposition = self.policy.get_conversion_disposition(target_type)
        values = columns[conversion.target_name]
        reasons = row_errors.reasons
        fraction_reasons = _find_excess_fractions(values, target_type)
        if fraction_reasons is not None:
            values = nullify_errors(values, fraction_reasons)
            reasons = merge_reasons(reasons, fraction_reasons)
        if reasons is not None:
            reasons = join_text(reasons, "; cast it in the expression, or set 'lenient: true'")
        errors = FormulaErrors(reasons, disposition, can_only_truncate(target_type))
        if self.is_secret:
            errors = _mask_reasons(errors)
        return values, [errors]

    def _classify_errors(self, reasons: pa.Array, rows: pa.RecordBatch) -> list[FormulaErrors]:
        if self._formula.tree is self._truncating_formula.tree:
            return [FormulaErrors(reasons, self.policy.on_error)]
        # An error is a truncation if the row succeeds once the casts truncate its text.
        _, error_reasons = self._evaluator.evaluate(self._truncating_formula, rows)
        truncation_reasons = reasons
        if error_reasons is not None:
            truncation_reasons = nullify_unless(reasons, error_reasons.is_null())
        return [
            FormulaErrors(error_reasons, self.policy.on_error),
            FormulaErrors(truncation_reasons, self.policy.on_truncation, is_truncation=True),
        ]


def _find_excess_fractions(values: pa.Array, target: DataType) -> pa.Array | None:
    """Return a reason for each of `values` with more decimals of a second than `target` has."""
    if not pa.types.is_timestamp(values.type) and not pa.types.is_time(values.type):
        return None
    resolution = to_int_scalar(10 ** (6 - get_fraction_digits(target)))
    microseconds = values.view(pa.int64())
    truncated = pc.multiply(pc.divide(microseconds, resolution), resolution)
    has_excess = pc.not_equal(truncated, microseconds)
    if not has_excess.true_count:
        return None
    messages = join_text(format_values(values), f" has more decimals than a {target} can represent")
    return nullify_unless(messages, has_excess)


def _mask_reasons(errors: FormulaErrors) -> FormulaErrors:
    """Replace the reasons in `errors`, which can quote any intermediate value of a formula."""
    if errors.reasons is None:
        return errors
    cause = "a value is too long for its type" if errors.is_truncation else "the expression failed"
    reason = to_string_scalar(
        f"{cause}; the values are not shown, since the expression reads a secret"
    )
    return errors._replace(reasons=pc.if_else(errors.reasons.is_valid(), reason, NULL_TEXT))


def _make_casts_truncate(node: TypedNode) -> TypedNode:
    """Return a tree whose casts to text truncate long values, or `node` if it has no such cast."""
    result, calls = flatten_call_chain(node)
    for call in calls:
        arguments = [result, *map(_make_casts_truncate, call.arguments[1:])]
        max_length = call.type.length
        is_text_cast = len(arguments) == 1 and call.type.family is Family.TEXT
        input_length = result.type.length
        if (
            is_text_cast
            and max_length is not None
            and (not input_length or input_length > max_length)
        ):
            prefix = text.RULES["LEFT"](cast(result, types.STRING), Constant(types.I4, max_length))
            result = cast(prefix, call.type)
        elif all(new is old for new, old in zip(arguments, call.arguments, strict=True)):
            result = call
        else:
            result = replace(call, arguments=tuple(arguments))
    return result
