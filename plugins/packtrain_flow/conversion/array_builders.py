"""Vectorized operations on Arrow string arrays and boolean masks."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.scalars import (
    make_null_scalar,
    to_binary_scalar,
    to_bool_scalar,
    to_int_scalar,
    to_string_scalar,
)

NULL_TEXT = make_null_scalar(pa.string())
FALSE = to_bool_scalar(False)
_MAX_QUOTED_LENGTH = 60
_MIN_VECTORIZED_SIZE = 32 << 10


def get_data_bytes(text: pa.Array) -> bytes:
    """Return the values of `text` concatenated: the fastest way to test for a character."""
    _, offset_buffer, data_buffer = text.buffers()
    if not len(text) or data_buffer is None:
        return b""
    offsets = memoryview(offset_buffer)[: 4 * (text.offset + len(text) + 1)].cast("i")
    return bytes(memoryview(data_buffer)[offsets[text.offset] : offsets[-1]])


def match_full(text: pa.Array, pattern: str) -> pa.Array:
    """Return a mask of the values of `text` that match `pattern` in full. NULL gives false."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(FALSE)


def nullify_unless(text: pa.Array, mask: pa.Array) -> pa.Array:
    """Return `text` with NULL wherever `mask` is not true."""
    if mask.true_count == len(mask):
        return text
    return pc.if_else(mask, text, NULL_TEXT)


def nullify_where(text: pa.Array, mask: pa.Array) -> pa.Array:
    """Return `text` with NULL wherever `mask` is true."""
    if not mask.true_count:
        return text
    return pc.if_else(mask.fill_null(FALSE), NULL_TEXT, text)


def nullify_errors(values: pa.Array, reasons: pa.Array) -> pa.Array:
    """Return `values` with NULL wherever `reasons` has an entry."""
    indices = pa.arange(0, len(values))
    return values.take(pc.if_else(reasons.is_null(), indices, make_null_scalar(indices.type)))


def merge_reasons(first: pa.Array | None, second: pa.Array) -> pa.Array:
    """Return each row's reason in `first`, or else in `second`."""
    return second if first is None else pc.coalesce(first, second)


def find_first_true(mask: pa.Array) -> int | None:
    """Return the index of the first true value of `mask`, or None."""
    if not mask.true_count:
        return None
    return int(pc.indices_nonzero(mask)[0].as_py())


def get_max_byte_length(text: pa.Array) -> int:
    """Return the size in bytes of the longest value of `text`, or 0 if all are NULL."""
    return int(pc.max(pc.binary_length(text)).as_py() or 0)


def quote_value(value: str) -> str:
    """Return `value` quoted for an error message, and truncated if it is long."""
    if len(value) > _MAX_QUOTED_LENGTH:
        value = f"{value[:_MAX_QUOTED_LENGTH]}..."
    return repr(value)


def join_text(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Concatenate `parts` row by row, with `separator` between them. Any NULL gives NULL."""
    values = (
        to_string_scalar(part) if isinstance(part, str) else part for part in (*parts, separator)
    )
    return pc.binary_join_element_wise(*values)


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, without a copy if it has one chunk."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks()


def count_substring(data: bytes, substring: bytes) -> int:
    """Return `data.count(substring)`. For a byte or CRLF, Arrow's comparison is much faster."""
    if len(data) < _MIN_VECTORIZED_SIZE or (len(substring) != 1 and substring != b"\r\n"):
        return data.count(substring)
    codes = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
    masks = []
    for offset, code in enumerate(substring):
        window = codes.slice(offset, len(data) - len(substring) + 1)
        masks.append(pc.equal(window, to_int_scalar(code).cast(pa.uint8())))
    return int(reduce(pc.and_, masks).true_count)


def contains_pattern(data: bytes, pattern: str) -> bool:
    """Search `data` for `pattern` with Arrow's regex engine, several times faster than `re`."""
    return bool(pc.match_substring_regex(to_binary_scalar(data), pattern).as_py())
