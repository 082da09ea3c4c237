"""Detection of the values that a server would silently round or truncate on assignment."""

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.batches import decode_columns
from packtrain_sql.arrow.scalars import to_int_scalar
from packtrain_sql.arrow.write_tags import allows_rounding
from packtrain_sql.errors import RejectedRowError

_FRACTION_DIGITS_BY_UNIT = frozendict(s=0, ms=3, us=6, ns=9)
_EXACT_DIGITS_BY_FLOAT_BITS = frozendict({32: 6, 64: 15})
_MAX_QUOTED_LENGTH = 200

type _Finder = Callable[[pa.Array], str | None]
"""Returns the text of the first value that a column would alter, or None if there is none."""


class ColumnLimits(NamedTuple):
    """The limits beyond which a column of the SQL type `declaration` alters a value."""

    declaration: str
    scale: int | None = None
    """The number of decimals of an exact number. It is negative for multiples of ten."""
    float_bits: int | None = None
    fraction_digits: int | None = None
    """The number of decimals of a second."""
    is_date: bool = False
    max_characters: int | None = None
    is_padded: bool = False
    """Whether trailing spaces are insignificant."""
    max_bytes: int | None = None
    allows_nul: bool = True
    """Whether its text can contain U+0000. If not, that is an error even where rounding is not."""


class ValueChecks:
    """The checks that the rows of `batch` need for the `limits`, which are by column name.

    It is false if the types of `batch` guarantee that every value is stored unchanged.
    """

    def __init__(self, batch: pa.RecordBatch, limits: Mapping[str, ColumnLimits]) -> None:
        self._checks: list[tuple[str, pa.Array, _Finder]] = []
        self._texts_without_nul: list[tuple[str, pa.Array]] = []
        self._limits = limits
        for field, (name, kind, values) in zip(batch.schema, decode_columns(batch), strict=True):
            if name not in limits:
                continue
            if kind == "string" and not limits[name].allows_nul:
                self._texts_without_nul.append((name, values))
            if not allows_rounding(field):
                finders = _select_finders(values.type, kind, limits[name])
                self._checks += [(name, values, finder) for finder in finders]

    def __bool__(self) -> bool:
        return bool(self._checks or self._texts_without_nul)

    def run(self) -> None:
        """Raise `RejectedRowError` for the first value that its column would alter."""
        for name, values in self._texts_without_nul:
            if _contains_nul(values.cast(pa.string()).view(pa.binary())):
                raise RejectedRowError(
                    f"the column '{name}' cannot store text with a NUL character (U+0000)", name
                )
        for name, values, find_altered_value in self._checks:
            text = find_altered_value(values)
            if text is not None:
                raise create_rejection(name, self._limits[name].declaration, text)


def create_rejection(column_name: str, declaration: str, text: str) -> RejectedRowError:
    """Return the error for the value `text`, which a column of the type `declaration` alters."""
    # A long value is omitted, since a truncated secret would not be masked.
    subject = f"a value of {len(text)} characters"
    if len(text) <= _MAX_QUOTED_LENGTH:
        subject = repr(text)
    return RejectedRowError(
        f"{subject} would be rounded or truncated by {declaration}, "
        f"the type of the column '{column_name}'",
        column_name,
    )


def _contains_nul(texts: pa.Array) -> bool:
    """Scan the bytes of all binary `texts` at once, which is faster than a search in each."""
    _, offset_buffer, data = texts.buffers()
    if not texts.total_values_length:
        return False
    start = pa.Array.from_buffers(pa.int32(), 1, [None, offset_buffer], offset=texts.offset)[0]
    all_bytes = pa.Array.from_buffers(
        pa.uint8(), texts.total_values_length, [None, data], offset=start.as_py()
    )
    if pc.min(all_bytes).as_py():
        return False
    return bool(pc.match_substring(texts, "\0").true_count)  # a NULL can have bytes too


def _select_finders(data_type: pa.DataType, kind: str, limits: ColumnLimits) -> Iterator[_Finder]:
    """Yield the checks for values of `data_type`, whose type kind is `kind`."""
    if kind in ("binary", "bool") or pa.types.is_null(data_type):
        return
    if limits.scale is not None and not _has_max_scale(data_type, limits.scale):
        yield partial(_find_excess_decimals, limits.scale)
    if limits.float_bits and not _has_max_float_bits(data_type, limits.float_bits):
        yield partial(_find_inexact_float, limits.float_bits)
    if limits.fraction_digits is not None:
        if kind == "string":
            yield partial(_find_match, rf":\d\d\.\d{{{limits.fraction_digits}}}\d*[1-9]")
        elif kind.startswith("time"):
            excess_digits = _FRACTION_DIGITS_BY_UNIT[data_type.unit] - limits.fraction_digits
            if excess_digits > 0:
                yield partial(_find_indivisible_time, 10**excess_digits)
    if limits.is_date and kind != "date":
        yield partial(_find_match, r"\d[T ]0+(:0+)*[:.]0*[1-9]|\d[T ]0?[1-9]\d?:\d")
    if limits.max_characters is not None:
        yield partial(_find_long_text, limits.max_characters, is_padded=limits.is_padded)
    if limits.max_bytes is not None:
        yield partial(_find_long_bytes, limits.max_bytes)


def _has_max_scale(data_type: pa.DataType, scale: int) -> bool:
    if pa.types.is_decimal(data_type):
        return bool(data_type.scale <= scale)
    return bool(pa.types.is_integer(data_type) and scale >= 0)


def _has_max_float_bits(data_type: pa.DataType, float_bits: int) -> bool:
    return bool(pa.types.is_floating(data_type) and data_type.bit_width <= float_bits)


def _get_first_text(values: pa.Array, mask: pa.Array) -> str | None:
    if not mask.true_count:
        return None
    return str(values.filter(mask)[:1].cast(pa.string())[0].as_py())


def _find_match(pattern: str, values: pa.Array) -> str | None:
    texts = values.cast(pa.string())
    return _get_first_text(texts, pc.match_substring_regex(texts, pattern))


def _find_excess_decimals(scale: int, values: pa.Array) -> str | None:
    texts = values.cast(pa.string())
    exact_pattern = rf"^-?\d*(\.\d{{0,{scale}}}0*)?$"
    if scale < 0:
        exact_pattern = rf"^-?(0|\d*0{{{-scale}}})(\.0*)?$"
    candidates = texts.filter(pc.invert(pc.match_substring_regex(texts, exact_pattern)))
    for text in candidates.unique().to_pylist():
        number = _parse_finite_number(text)
        if number and _get_min_scale(number) > scale:
            return str(text)
    return None


def _get_min_scale(number: Decimal) -> int:
    """Return the smallest scale that represents the finite, non-zero `number`."""
    _, digits, exponent = number.as_tuple()
    trailing_zero_count = len(digits) - len(bytes(digits).rstrip(b"\0"))
    return -int(exponent) - trailing_zero_count


def _parse_finite_number(text: str) -> Decimal | None:
    """Return None for any other `text`, which the server stores unchanged or rejects."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def _find_inexact_float(float_bits: int, values: pa.Array) -> str | None:
    """A value is retained if it equals the nearest float, or that float's shortest text."""
    texts = values.cast(pa.string())
    exact_digits = to_int_scalar(_EXACT_DIGITS_BY_FLOAT_BITS[float_bits])
    candidates = texts.filter(pc.greater(pc.binary_length(texts), exact_digits)).unique()
    try:
        floats = candidates.cast(pa.float32() if float_bits == 32 else pa.float64())
    except pa.ArrowInvalid:
        return None  # the server rejects text that is not a number
    columns = (candidates, floats, floats.cast(pa.string()))
    for text, nearest, shortest in zip(*(column.to_pylist() for column in columns), strict=True):
        number = _parse_finite_number(text)
        if number and number not in map(Decimal, (shortest, nearest, repr(nearest))):
            return str(text)
    return None


def _find_indivisible_time(divisor: int, values: pa.Array) -> str | None:
    ticks = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    step = to_int_scalar(divisor)
    return _get_first_text(values, pc.not_equal(pc.multiply(pc.divide(ticks, step), step), ticks))


def _find_long_text(max_characters: int, values: pa.Array, *, is_padded: bool) -> str | None:
    texts = values.cast(pa.string())
    if (pc.max(pc.binary_length(texts)).as_py() or 0) <= max_characters:
        return None
    significant = pc.ascii_rtrim(texts, " ") if is_padded else texts
    is_long = pc.greater(pc.utf8_length(significant), to_int_scalar(max_characters))
    return _get_first_text(texts, is_long)


def _find_long_bytes(max_bytes: int, values: pa.Array) -> str | None:
    texts = values.cast(pa.string())
    return _get_first_text(texts, pc.greater(pc.binary_length(texts), to_int_scalar(max_bytes)))
