"""Marking a sheet's rows that have no visible value or equal the header, so they are read as data.

The marker is an XML comment in the row, which spreadsheets ignore. It has the positions of the
table's first and last columns, since tables can be side by side. One without them applies to all.
"""

import re
from collections.abc import Iterator, Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import match_full
from packtrain_flow.conversion.to_text import is_text_type, normalize_array
from packtrain_flow.files.repeated_headers import find_header_rows
from packtrain_sql.arrow.scalars import to_string_scalar

_MARKER_START = "<!--packtrain:null-row"
_MARKER = re.compile(rf"{_MARKER_START}(?::(\d+)-(\d+))?-->".encode())
_ROW_START = re.compile(rb'<row r="(\d{1,7})"')


def build_markers(rows: pa.RecordBatch, positions: Sequence[int]) -> pa.Array | str:
    """Return the XML that starts each of `rows`: the marker, or the empty string."""
    columns = list(map(normalize_array, rows.columns))
    masks = [_mask_blank_rows(columns), _mask_header_rows(columns, rows.schema.names)]
    masks = [mask for mask in masks if mask is not None]
    if not masks:
        return ""
    marker = f"{_MARKER_START}:{min(positions)}-{max(positions)}-->"
    return pc.if_else(reduce(pc.or_, masks), to_string_scalar(marker), to_string_scalar(""))


def _mask_header_rows(columns: Sequence[pa.Array], names: Sequence[str]) -> pa.Array | None:
    if not columns or not all(is_text_type(column.type) for column in columns):
        return None
    indices = pa.arange(0, len(columns[0]))
    header_indices = find_header_rows(columns, indices, names)
    return pc.is_in(indices, pa.array(header_indices, pa.int64())) if header_indices else None


def _mask_blank_rows(columns: Sequence[pa.Array]) -> pa.Array | None:
    is_blank = None
    for values in columns:
        is_empty = values.is_null()
        if is_text_type(values.type):
            is_empty = pc.or_kleene(is_empty, match_full(pc.utf8_trim_whitespace(values), ""))
        is_blank = is_empty if is_blank is None else pc.and_(is_blank, is_empty)
        if not is_blank.true_count:
            return None
    return is_blank


def find_marked_rows(xml: bytes, positions: range) -> Iterator[int]:
    """Yield the number of each row in `xml` that is marked for any of the columns `positions`."""
    for marker in _MARKER.finditer(xml):
        row = _ROW_START.match(xml, xml.rfind(b"<row ", 0, marker.start()))
        is_beside = marker[1] and (
            int(marker[2]) < positions.start or int(marker[1]) >= positions.stop
        )
        if row and not is_beside:
            yield int(row[1])
