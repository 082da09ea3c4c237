"""Planning the conversions of a step's columns, and applying them with their dispositions."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import ExpressionError, TaskError
from packtrain.expressions import DataType, Family, Kind
from packtrain.expressions.casts import cast
from packtrain.expressions.typed_tree import Input
from packtrain_flow.conversion.from_text import truncate_values
from packtrain_flow.data.array_conversion import convert_array, has_text_form
from packtrain_flow.data.batch import RowErrors
from packtrain_flow.data.columns import format_type
from packtrain_flow.files import ErrorPolicy, Notation, to_arrow_type, to_data_type
from packtrain_flow.files.handling import can_only_truncate

_NUMERIC_FAMILIES = frozenset({Family.NUMBER, Family.BOOLEAN})


class ColumnConversion(NamedTuple):
    """The conversion of input column `source_name` to output column `target_name`."""

    source_name: str
    target_name: str
    target_type: DataType
    notation: Notation | None = None
    policy: ErrorPolicy | None = None
    """The column's dispositions. Either all conversions of a step have a policy, or none has."""
    source_type: DataType | None = None
    """The declared type of the source, if it is more specific than the Arrow type."""


def plan_conversion(
    source: pa.Field,
    target_name: str,
    target_type: DataType,
    notation: Notation | None = None,
    policy: ErrorPolicy | None = None,
    source_type: DataType | None = None,
) -> ColumnConversion:
    """Return the conversion of `source` to `target_type`, or raise a `TaskError` if none exists."""
    if source_type and to_arrow_type(fit_type(source_type, source)) != source.type:
        source_type = None  # an untyped database can return another type than the declared one
    conversion = ColumnConversion(
        source.name, target_name, target_type, notation, policy, source_type
    )
    if notation and notation.lenient:
        with suppress(ExpressionError):
            cast(Input(source_type or to_data_type(source.type), 0), target_type)
            return conversion
    families = {to_data_type(source.type).family, target_type.family}
    is_text_conversion = Family.TEXT in families and Family.OBJECT not in families
    is_text_conversion |= target_type.family is Family.TEXT and has_text_form(source.type)
    is_supported = len(families) == 1 or families == _NUMERIC_FAMILIES or is_text_conversion
    if not is_supported and not pa.types.is_null(source.type):
        raise TaskError(
            f"cannot convert '{source.name}' ({format_type(source.type)}) to '{target_name}' "
            f"({target_type}); use a cast in a derive step"
        )
    return conversion


def plan_result_conversion(
    source: pa.Field,
    target_name: str,
    target_type: DataType,
    notation: Notation | None = None,
    policy: ErrorPolicy | None = None,
) -> ColumnConversion:
    """Return the conversion of `source`, which a Python function returned, to its declared type.

    Python has no 32-bit float, so declaring one is the function's way to round its result.
    """
    if source.type == pa.float64() and target_type.kind is Kind.R4:
        notation = Notation(lenient=True)
    return plan_conversion(source, target_name, target_type, notation, policy)


def fit_type(data_type: DataType, source: pa.Field) -> DataType:
    """Return `data_type`, without digits below a microsecond if `source` cannot supply them.

    A column of microseconds has Arrow's own type, which is faster and which every target stores.
    """
    source_type = to_data_type(source.type)
    if source_type.has_nanoseconds or source_type.family is Family.TEXT:
        return data_type
    return data_type.drop_nanoseconds()


def convert_columns(
    rows: pa.RecordBatch, conversions: Iterable[ColumnConversion]
) -> tuple[dict[str, pa.Array], RowErrors]:
    """Apply `conversions` to `rows`. Return the columns by target name, and the row errors."""
    columns = {}
    errors = RowErrors()
    for source_name, name, target_type, notation, policy, source_type in conversions:
        values = rows[source_name]
        if policy and policy.truncates:
            unbounded_type = target_type._replace(length=None)
            untruncated = convert_array(values, unbounded_type, notation, source_type)
            columns[name], reasons = truncate_values(untruncated, target_type.length)
            errors.add_with_disposition(name, reasons, policy.on_error)
            continue
        columns[name], reasons = convert_array(values, target_type, notation, source_type)
        if policy:
            disposition = policy.get_conversion_disposition(target_type)
            is_truncation = can_only_truncate(target_type)
            errors.add_with_disposition(name, reasons, disposition, is_truncation=is_truncation)
        else:
            errors.add(name, reasons)
    return columns, errors


def convert_columns_or_raise(
    rows: pa.RecordBatch, conversions: Iterable[ColumnConversion]
) -> dict[str, pa.Array]:
    """Call `convert_columns`, and raise the first row error as a `TaskError`.

    This is for `rows` that have no error output, such as those of a reference table.
    """
    columns, errors = convert_columns(rows, conversions)
    if errors:
        index = pc.index(errors.reasons.is_valid(), True).as_py()
        raise TaskError(f"column {errors.columns[index]}: {errors.reasons[index]}")
    return columns
