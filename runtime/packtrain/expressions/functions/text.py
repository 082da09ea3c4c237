"""Functions on text. Positions start at 1 and count characters."""

from collections.abc import Callable
from functools import partial

from packtrain.errors import ExpressionError
from packtrain.expressions.arrow.compute import (
    Compute,
    Kernel,
    Values,
    build_kernel,
    require_pattern,
)
from packtrain.expressions.typed_tree import Call, Rule, TypedNode, require_family, require_integer
from packtrain.expressions.types import I4, STRING, DataType, Family, Kind

MAX_LENGTH = 1 << 26
_BATCH_SAFE_LENGTH = 1 << 15
_MAX_ARROW_LENGTH = 1 << 31

_IS_NOT_ASCII_SQL = "strlen({0}) != length({0})"
# DuckDB and Python use different versions of Unicode, and differ on İ, ẞ and a few more.
_HAS_AMBIGUOUS_CASE_SQL = (
    r"regexp_matches({0}, '[\x{{130}}\x{{180}}-\x{{19F}}\x{{220}}-\x{{2AF}}\x{{1000}}-\x{{1DFF}}"
    r"\x{{1E9E}}\x{{1F00}}-\x{{1FFF}}\x{{2C00}}-\x{{2DFF}}\x{{A000}}-\x{{ABFF}}"
    r"\x{{10000}}-\x{{1EFFF}}]')"
)
_UNAMBIGUOUS_CASE_PATTERN = (
    r"[\x{0}-\x{12F}\x{132}-\x{17F}\x{400}-\x{4FF}\x{2000}-\x{20CF}\x{3000}-\x{9FFF}]*"
)
"""Latin, Cyrillic, punctuation and CJK, whose case Arrow converts as Python does, except for ß."""
# With every delimiter turned into the first one, a single split finds the tokens.
_TOKENS_SQL = (
    "list_filter(string_split(translate({0}, {1}, repeat({1}[1], length({1}))), {1}[1]), "
    "lambda token: token != '')"
)


def _require_minimum(minimum: int, value: int, argument_name: str) -> int:
    if value < minimum:
        raise ExpressionError(f"{argument_name} must be at least {minimum}, not {value}")
    return value


def _validate_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise ExpressionError(f"the result would be longer than {MAX_LENGTH:,} characters")


def _build_transform(
    apply: Callable[[str], str], sql: str, unless: str | None, kernel: Kernel, text: TypedNode
) -> TypedNode:
    require_family(Family.TEXT, text)
    return Call(STRING, (text,), apply, sql, fallback_condition=unless, kernel=kernel)


def _build_trim(strip: Callable[[str, str], str], name: str, text: TypedNode) -> TypedNode:
    """`name` is that of DuckDB's function, and the suffix of Arrow's."""
    kernel = build_kernel(f"ascii_{name}", characters=" ")
    sql = f"{name}({{0}}, ' ')"
    return _build_transform(lambda value: strip(value, " "), sql, None, kernel, text)


def _build_reverse(text: TypedNode) -> TypedNode:
    kernel = build_kernel("utf8_reverse")
    return _build_transform(
        lambda value: value[::-1], "reverse({0})", _IS_NOT_ASCII_SQL, kernel, text
    )


def _build_lower(text: TypedNode) -> TypedNode:
    def convert_values(compute: Compute, values: Values) -> Values:
        require_pattern(compute, values, _UNAMBIGUOUS_CASE_PATTERN)
        return compute("utf8_lower", values)

    apply = partial(_convert_case, str.lower)
    return _build_transform(apply, "lower({0})", _HAS_AMBIGUOUS_CASE_SQL, convert_values, text)


def _build_upper(text: TypedNode) -> TypedNode:
    def convert_values(compute: Compute, values: Values) -> Values:
        require_pattern(compute, values, _UNAMBIGUOUS_CASE_PATTERN)
        converted = compute("utf8_upper", values)
        return compute("replace_substring", converted, pattern="ẞ", replacement="ß")

    apply = partial(_convert_case, str.upper)
    sql = "replace(upper({0}), 'ẞ', 'ß')"
    return _build_transform(apply, sql, _HAS_AMBIGUOUS_CASE_SQL, convert_values, text)


def _convert_case(convert: Callable[[str], str], text: str) -> str:
    """Apply `convert` to `text`, except to characters whose length it would change, such as ß."""
    if text.isascii():
        return convert(text)
    return "".join(new if len(new := convert(old)) == 1 else old for old in text)


def _build_len(text: TypedNode) -> TypedNode:
    if text.type.family is Family.BYTES:
        return Call(I4, (text,), len, "octet_length({0})")
    require_family(Family.TEXT, text)
    return Call(I4, (text,), len, "length({0})", kernel=build_kernel("utf8_length"))


def _build_left_or_right(side: str, text: TypedNode, count: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text)
    require_integer(count)

    def apply(value: str, length: int) -> str:
        _require_minimum(0, length, f"the length in {side}")
        if side == "LEFT":
            return value[:length]
        return value[max(0, len(value) - length) :]

    def slice_values(compute: Compute, values: Values, lengths: Values) -> Values:
        length = min(compute.get_constant(lengths, minimum=0), _MAX_ARROW_LENGTH)
        if side == "LEFT" or not length:
            return compute("utf8_slice_codeunits", values, start=0, stop=length)
        return compute("utf8_slice_codeunits", values, start=-length)

    sql = f'"{side}"({{0}}, CAST({{1}} AS INTEGER))'
    return Call(
        STRING, (text, count), apply, sql, fallback_condition="{1} < 0", kernel=slice_values
    )


def _build_substring(text: TypedNode, start: TypedNode, count: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text)
    require_integer(start, count)

    def apply(value: str, position: int, length: int) -> str:
        first = _require_minimum(1, position, "the start in SUBSTRING") - 1
        return value[first : first + _require_minimum(0, length, "the length in SUBSTRING")]

    def slice_values(compute: Compute, values: Values, starts: Values, lengths: Values) -> Values:
        first = min(compute.get_constant(starts, minimum=1) - 1, _MAX_ARROW_LENGTH)
        length = min(compute.get_constant(lengths, minimum=0), _MAX_ARROW_LENGTH)
        return compute("utf8_slice_codeunits", values, start=first, stop=first + length)

    sql = "substring({0}, CAST({1} AS INTEGER), CAST({2} AS INTEGER))"
    unless = "{1} < 1 OR {2} < 0"
    arguments = (text, start, count)
    return Call(STRING, arguments, apply, sql, fallback_condition=unless, kernel=slice_values)


def _build_findstring(text: TypedNode, search_text: TypedNode, occurrence: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text, search_text)
    require_integer(occurrence)

    def apply(value: str, needle: str, count: int) -> int:
        position = 0
        for _ in range(_require_minimum(1, count, "the occurrence in FINDSTRING")):
            position = value.find(needle, position) + 1
            if not needle or not position:
                return 0
        return position

    def find_values(compute: Compute, values: Values, needles: Values, counts: Values) -> Values:
        compute.require(compute.get_constant(counts) == 1)
        compute.require(compute("not_equal", needles, ""))
        compute.require(compute("string_is_ascii", values))  # Arrow's offsets count bytes
        offsets = compute("find_substring", values, pattern=compute.get_constant(needles))
        return compute("add", offsets, 1)

    unless = "{2} IS DISTINCT FROM 1 OR {1} = ''"
    arguments = (text, search_text, occurrence)
    sql = "instr({0}, {1})"
    return Call(I4, arguments, apply, sql, fallback_condition=unless, kernel=find_values)


def _build_replace(text: TypedNode, old: TypedNode, new: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text, old, new)

    def apply(value: str, needle: str, replacement: str) -> str:
        if not needle:
            return value
        _validate_length(value.count(needle) * len(replacement))
        return value.replace(needle, replacement)

    def replace_values(
        compute: Compute, values: Values, needles: Values, replacements: Values
    ) -> Values:
        needle = compute.get_constant(needles)
        replacement = compute.get_constant(replacements)
        if not needle:
            return values
        max_size = _BATCH_SAFE_LENGTH // max(len(replacement), 1)
        compute.require(compute("less_equal", compute("binary_length", values), max_size))
        return compute("replace_substring", values, pattern=needle, replacement=replacement)

    unless = f"strlen({{0}}) * strlen({{2}}) > {_BATCH_SAFE_LENGTH}"
    sql = "replace({0}, {1}, {2})"
    arguments = (text, old, new)
    return Call(STRING, arguments, apply, sql, fallback_condition=unless, kernel=replace_values)


def _build_replicate(text: TypedNode, times: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text)
    require_integer(times)

    def apply(value: str, count: int) -> str:
        _validate_length(len(value) * _require_minimum(0, count, "the count in REPLICATE"))
        return value and value * count

    unless = f"{{1}} < 0 OR strlen({{0}}) * {{1}} > {_BATCH_SAFE_LENGTH}"
    return Call(
        STRING, (text, times), apply, "repeat({0}, CAST({1} AS INTEGER))", fallback_condition=unless
    )


def _split_tokens(text: str, delimiters: str) -> list[str]:
    if not delimiters:
        return [text] if text else []
    first = delimiters[0]
    joined = text.translate(dict.fromkeys(map(ord, delimiters), first))
    return [token for token in joined.split(first) if token]


def _build_token(text: TypedNode, delimiters: TypedNode, occurrence: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text, delimiters)
    require_integer(occurrence)

    def apply(value: str, separators: str, number: int) -> str:
        index = _require_minimum(1, number, "the occurrence in TOKEN") - 1
        return "".join(_split_tokens(value, separators)[index : index + 1])

    empty_or_null = "CASE WHEN {2} IS NOT NULL THEN substring({0} || {1}, 1, 0) END"
    sql = f"coalesce({_TOKENS_SQL}[CAST({{2}} AS INTEGER)], {empty_or_null})"
    unless = "{2} < 1 OR {1} = ''"
    return Call(STRING, (text, delimiters, occurrence), apply, sql, fallback_condition=unless)


def _build_tokencount(text: TypedNode, delimiters: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text, delimiters)

    def apply(value: str | None, separators: Callable[[], str | None]) -> int:
        if value is None:
            return 0
        characters = separators()
        if characters is None:
            return 0
        return len(_split_tokens(value, characters))

    sql = f"CASE WHEN {{0}} IS NULL THEN 0 ELSE coalesce(len({_TOKENS_SQL}), 0) END"
    return Call(I4, (text, delimiters), apply, sql, fallback_condition="{1} = ''", lazy=True)


def _build_codepoint(text: TypedNode) -> TypedNode:
    require_family(Family.TEXT, text)

    def apply(value: str) -> int | None:
        if not value:
            return None
        return int.from_bytes(value[0].encode("utf-16-be", "surrogatepass")[:2])

    return Call(DataType(Kind.UI2), (text,), apply, "unicode(nullif({0}, ''))")


def _build_hex(number: TypedNode) -> TypedNode:
    require_integer(number)
    mask = (1 << number.type.bits) - 1
    return Call(
        STRING,
        (number,),
        lambda value: f"{value & mask:X}",
        "hex({0})",
        fallback_condition="{0} < 0",
    )


RULES: dict[str, Rule] = {
    "CODEPOINT": _build_codepoint,
    "FINDSTRING": _build_findstring,
    "HEX": _build_hex,
    "LEFT": partial(_build_left_or_right, "LEFT"),
    "LEN": _build_len,
    "LOWER": _build_lower,
    "LTRIM": partial(_build_trim, str.lstrip, "ltrim"),
    "REPLACE": _build_replace,
    "REPLICATE": _build_replicate,
    "REVERSE": _build_reverse,
    "RIGHT": partial(_build_left_or_right, "RIGHT"),
    "RTRIM": partial(_build_trim, str.rstrip, "rtrim"),
    "SUBSTRING": _build_substring,
    "TOKEN": _build_token,
    "TOKENCOUNT": _build_tokencount,
    "TRIM": partial(_build_trim, str.strip, "trim"),
    "UPPER": _build_upper,
}
