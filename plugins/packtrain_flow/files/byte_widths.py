"""Fixed-width text whose widths count the bytes of its encoding instead of characters."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc


def encode_values(text: pa.Array, encoding: str) -> pa.Array:
    """Return `text` as a binary array in `encoding`. A character that it lacks becomes one byte."""
    if encoding in ("utf-8", "utf-8-sig"):
        return text.view(pa.binary())
    values = [value.encode(encoding, "replace") for value in text.to_pylist()]
    return pa.array(values, pa.binary())


def decode_values(data: pa.Array, encoding: str) -> pa.Array:
    """Decode the binary array `data`. A value with an incomplete character becomes NULL."""
    if encoding in ("utf-8", "utf-8-sig"):
        with suppress(pa.ArrowInvalid):
            return data.cast(pa.string())
    return pa.array([_decode_or_none(value, encoding) for value in data.to_pylist()], pa.string())


def is_multibyte(records: pa.Array, encoded_records: pa.Array) -> pa.Array:
    """Return which `records` have fewer characters than their `encoded_records` have bytes."""
    return pc.less(pc.utf8_length(records), pc.binary_length(encoded_records))


def is_aligned_by_bytes(record: str, encoded_record: bytes, boundaries: Sequence[int]) -> bool:
    """Return True if one of `boundaries` follows padding only when it is counted in bytes.

    Counted in characters, it then moves the start of the next value into the previous field.
    """
    for start, end in pairwise(boundaries):
        if record[:end].isascii() or record[end - 1 : end] in ("", " "):
            continue
        if end - start > 2 and encoded_record[end - 2 : end] == b"  ":
            return True
    return False


def _decode_or_none(value: bytes, encoding: str) -> str | None:
    try:
        return value.decode(encoding)
    except UnicodeDecodeError:
        return None
