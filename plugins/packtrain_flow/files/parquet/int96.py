"""Decoding INT96 timestamps, which have more range and precision than any of Arrow's own types.

Each column is read twice. Microseconds cover the range but drop three digits. Nanoseconds have
those digits, but wrap around outside the years 1678 to 2261.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import join_text, nullify_unless
from packtrain_flow.conversion.from_text import ConversionResult
from packtrain_flow.conversion.to_text import format_values
from packtrain_sql.arrow.precise_times import PreciseType, join_nanoseconds
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar

_NANOSECONDS_PER_MICROSECOND = 1000
_SCALE = 9


class Int96Column(NamedTuple):
    """The same values, read in both units."""

    microseconds: pa.Array
    nanoseconds: pa.Array

    def select_type(self) -> pa.DataType:
        """Return microseconds, unless a value needs more digits."""
        if self._is_precise().true_count:
            return PreciseType(self.microseconds.type, _SCALE)
        return self.microseconds.type

    def convert(self, target: pa.DataType) -> ConversionResult:
        """Return the values as a type from `select_type`, with an error for each that it lacks."""
        if isinstance(target, PreciseType):
            return ConversionResult(self._join_units(), None)
        is_precise = self._is_precise()
        if not is_precise.true_count:
            return ConversionResult(self.microseconds, None)
        text = nullify_unless(self.format_text(), is_precise)
        reason = "is finer than a microsecond; declare the column as DT_DBTIMESTAMP2(7) or string"
        values = pc.if_else(is_precise, make_null_scalar(target), self.microseconds)
        return ConversionResult(values, join_text("'", text, f"' {reason}"))

    def format_text(self) -> pa.Array:
        """Return the values as ISO text, with every digit."""
        return format_values(self._join_units())

    def has_nested_nanoseconds(self) -> bool:
        """Return True if a timestamp inside these nested values is finer than a microsecond."""
        leaves = zip(*map(_iterate_leaves, self), strict=True)
        return any(
            Int96Column(microseconds, nanoseconds)._is_precise().true_count
            for microseconds, nanoseconds in leaves
            if microseconds.type != nanoseconds.type
        )

    def _get_remainders(self) -> pa.Array:
        """The product wraps around as `nanoseconds` did, so the difference is always exact."""
        factor = to_int_scalar(_NANOSECONDS_PER_MICROSECOND)
        truncated = pc.multiply(self.microseconds.cast(pa.int64()), factor)
        return pc.subtract(self.nanoseconds.cast(pa.int64()), truncated)

    def _is_precise(self) -> pa.Array:
        return pc.not_equal(self._get_remainders(), to_int_scalar(0))

    def _join_units(self) -> pa.Array:
        return join_nanoseconds(self.microseconds, self._get_remainders(), _SCALE)


def _iterate_leaves(values: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(values.type):
        for child in values.flatten():
            yield from _iterate_leaves(child)
    elif pa.types.is_nested(values.type):
        yield from _iterate_leaves(values.values)
    else:
        yield values
