"""Detecting two unrelated quotes, such as an inch mark, that merge several rows into one."""

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.files.header_detection import NUMERIC_TEXT
from packtrain_sql.arrow.scalars import to_int_scalar

_PROSE_DELIMITERS = (",", ";", " ")
"""The delimiters that are common in a value of several lines."""


def mask_merge_candidates(records: pa.Array, delimiter: str, field_count: int) -> pa.Array:
    """Return which `records` span lines, with the delimiters of `field_count` fields on each."""
    break_counts = pc.count_substring(records, "\n")
    line_counts = pc.add(break_counts, to_int_scalar(1))
    expected_counts = pc.multiply(line_counts, to_int_scalar(field_count - 1))
    has_expected_count = pc.equal(pc.count_substring(records, delimiter), expected_counts)
    return pc.and_(pc.greater(break_counts, to_int_scalar(0)), has_expected_count)


def find_merged_rows(records: pa.Array, delimiter: str, quote: str, field_count: int) -> pa.Array:
    """Return which raw `records` are more likely to be several rows of `field_count` fields."""
    is_merged = [
        _is_merged(record, delimiter, quote, field_count) for record in records.to_pylist()
    ]
    return pa.array(is_merged, pa.bool_())


def _is_merged(record: str, delimiter: str, quote: str, field_count: int) -> bool:
    if record.count(quote) != 2:  # other quoted fields or doubled quotes show real quoting
        return False
    before, value, after = record.split(quote)
    if not (before + after).replace(delimiter, ""):
        return False
    spaced_delimiter = f"{delimiter} "
    has_punctuation = spaced_delimiter in value and spaced_delimiter not in before + after
    if has_punctuation and delimiter in _PROSE_DELIMITERS:
        return False
    rows = [line.split(delimiter) for line in record.split("\n")]
    if any(len(row) != field_count for row in rows):
        return False
    if delimiter not in _PROSE_DELIMITERS or (len(rows) > 2 and field_count > 2):
        return True
    return any(
        all(NUMERIC_TEXT.fullmatch(value) and quote not in value for value in column)
        for column in zip(*rows, strict=True)
    )
