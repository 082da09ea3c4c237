"""Converting text to a declared type, with a reason for each value that fails."""

from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Family
from packtrain_flow.conversion.array_builders import (
    get_max_byte_length,
    match_full,
    nullify_unless,
    nullify_where,
    quote_value,
)
from packtrain_flow.conversion.dates import DateParser, TimeParser
from packtrain_flow.conversion.nanoseconds import attach_nanoseconds, split_excess_digits
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.conversion.numbers import NumberParser
from packtrain_flow.conversion.parsers import (
    BooleanParser,
    BytesParser,
    GuidParser,
    ParseError,
    Parser,
)
from packtrain_flow.conversion.ssis_rules import create_lenient_parser, restrict_to_code_page
from packtrain_sql.arrow.scalars import to_int_scalar

_MAX_VALUE_LENGTH = 400
_CAST_SAMPLE_SIZE = 200
_COMMON_NULL_MARKERS = frozenset({"null", "none", "na", "n/a", "#n/a", "nan", "-", r"\n"})
_PARSERS_WITHOUT_NOTATION: frozendict[Family, type[Parser]] = frozendict(
    {
        Family.BOOLEAN: BooleanParser,
        Family.GUID: GuidParser,
        Family.BYTES: BytesParser,
        Family.TIME: TimeParser,
    }
)


class ConversionResult(NamedTuple):
    """The result of a conversion. Both arrays have the length of the input."""

    values: pa.Array
    """NULL where the conversion failed."""
    reasons: pa.Array | None
    """The error message of each failed value, and NULL for the others. None if none failed."""


def convert_text(
    text: pa.Array, target: DataType, notation: Notation | None = None
) -> ConversionResult:
    """Convert `text` to `target`. Nothing is inferred: a value ambiguous in `notation` fails."""
    if text.type != pa.string():
        text = text.cast(pa.string())
    if target.family is Family.TEXT:
        if notation and notation.lenient and target.code_page:
            text = restrict_to_code_page(text, target.code_page)
        return _validate_length(text, target.length)
    if target.has_nanoseconds:
        is_lenient = bool(notation and notation.lenient)
        text, nanoseconds = split_excess_digits(text, target, is_lenient=is_lenient)
        values, reasons = convert_text(text, target.drop_nanoseconds(), notation)
        return ConversionResult(*attach_nanoseconds(values, reasons, nanoseconds, target))
    parser = _create_parser(target, notation)
    if parser.accepts_canonical:
        values = _cast_canonical(text, parser)
        if values.null_count == text.null_count:
            return ConversionResult(values, None)
    else:
        values = pa.nulls(len(text), parser.result_type)
    is_remaining = pc.and_(text.is_valid(), values.is_null())
    remaining = _convert_noncanonical(text.filter(is_remaining), parser)
    return _replace_masked(values, is_remaining, remaining)


def truncate_values(converted: ConversionResult, length: int | None) -> ConversionResult:
    """Truncate the text or bytes in `converted` to `length`. None means no limit."""
    values = converted.values
    if length is None or get_max_byte_length(values) <= length:
        return converted
    if values.type == pa.string():
        return ConversionResult(pc.utf8_slice_codeunits(values, 0, length), converted.reasons)
    return ConversionResult(pc.binary_slice(values, 0, length), converted.reasons)


def _create_parser(target: DataType, notation: Notation | None) -> Parser:
    if notation and notation.lenient and (parser := create_lenient_parser(target, notation)):
        return parser
    if target.family is Family.NUMBER:
        return NumberParser(target, notation.decimal_mark if notation else None)
    if target.family is Family.DATE:
        return DateParser(target, notation.date_format if notation else None)
    return _PARSERS_WITHOUT_NOTATION[target.family](target)


def _cast_canonical(text: pa.Array, parser: Parser) -> pa.Array:
    """Cast the canonical values of `text`. The others become NULL."""
    if parser.can_cast(text):
        with suppress(pa.ArrowInvalid):
            # A cast with many invalid values is slow to fail, so a sample is cast first.
            parser.cast(text[:_CAST_SAMPLE_SIZE])
            return parser.cast(text)
    return parser.cast(nullify_unless(text, match_full(text, parser.canonical_pattern)))


def _convert_noncanonical(text: pa.Array, parser: Parser) -> ConversionResult:
    """Normalize and cast each distinct value of `text`, and parse in Python those that remain."""
    encoded = text.dictionary_encode()
    trimmed = pc.utf8_trim_whitespace(encoded.dictionary)
    normalized = parser.normalize(encoded.dictionary)
    distinct = ConversionResult(_cast_canonical(normalized, parser), None)
    needs_parsing = distinct.values.is_null()
    if parser.blank_is_null:
        needs_parsing = pc.and_(
            needs_parsing, pc.greater(pc.binary_length(trimmed), to_int_scalar(0))
        )
    if needs_parsing.true_count:
        parsed = _parse_values(
            parser, trimmed.filter(needs_parsing), normalized.filter(needs_parsing)
        )
        distinct = _replace_masked(distinct.values, needs_parsing, parsed)
    values = distinct.values.take(encoded.indices)
    if distinct.reasons is None:
        return ConversionResult(values, None)
    return ConversionResult(values, distinct.reasons.take(encoded.indices))


def _parse_values(parser: Parser, raw_values: pa.Array, normalized: pa.Array) -> ConversionResult:
    pairs = zip(raw_values.to_pylist(), normalized.to_pylist(), strict=True)
    values, reasons = zip(*(_parse_value(parser, *pair) for pair in pairs), strict=True)
    reason_array = pa.array(reasons, pa.string()) if any(reasons) else None
    return ConversionResult(pa.array(values, parser.result_type), reason_array)


def _parse_value(parser: Parser, raw_value: str, normalized: str | None) -> tuple[Any, str | None]:
    """Return the parsed value and None, or None and the error message."""
    reason = f"is not a valid {parser.target}"
    if len(raw_value) <= _MAX_VALUE_LENGTH or parser.target.family is Family.BYTES:
        try:
            return parser.parse(raw_value, normalized), None
        except ParseError as error:
            reason = str(error)
        except ValueError, ArithmeticError:
            pass
    if raw_value.casefold() in _COMMON_NULL_MARKERS:
        reason = f"is not a valid {parser.target}; to read it as NULL, set 'null_values'"
    return None, f"{quote_value(raw_value)} {reason}"


def _replace_masked(
    values: pa.Array, mask: pa.Array, replacements: ConversionResult
) -> ConversionResult:
    """Merge `replacements`, which has one entry for each true value of `mask`, into `values`."""
    if mask.true_count == len(mask):
        return replacements
    values = pc.replace_with_mask(values, mask, replacements.values)
    if replacements.reasons is None:
        return ConversionResult(values, None)
    return ConversionResult(values, _scatter_reasons(replacements.reasons, mask))


def _scatter_reasons(reasons: pa.Array, mask: pa.Array) -> pa.Array:
    """Return an array with `reasons` at the true values of `mask`, and NULL elsewhere."""
    indices = pa.nulls(len(mask), pa.int64())
    return reasons.take(pc.replace_with_mask(indices, mask, pa.arange(0, len(reasons))))


def _validate_length(text: pa.Array, max_length: int | None) -> ConversionResult:
    if max_length is None or get_max_byte_length(text) <= max_length:
        return ConversionResult(text, None)
    is_too_long = pc.greater(pc.utf8_length(text), to_int_scalar(max_length))
    if not is_too_long.true_count:
        return ConversionResult(text, None)
    long_values = text.filter(is_too_long).to_pylist()
    messages = [
        f"{quote_value(value)} is longer than {max_length} characters" for value in long_values
    ]
    is_too_long = pc.and_kleene(is_too_long, is_too_long.is_valid())
    reasons = _scatter_reasons(pa.array(messages, pa.string()), is_too_long)
    return ConversionResult(nullify_where(text, is_too_long), reasons)
