"""Finding the rows that repeat a table's header, as in exports that were concatenated."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import get_data_bytes
from packtrain_flow.files.column_binding import normalize_name

_BYTE_ORDER_MARK = "\ufeff"
_IGNORED_CHARACTERS = f' \t"{_BYTE_ORDER_MARK}'
"""A byte-order mark within a file also hides the opening quote after it from the parser."""


def find_header_rows(
    fields: Sequence[pa.Array], lines: pa.Array, header: Sequence[str | None]
) -> dict[int, bool]:
    """Return the line of each row of `fields` with the names of `header`, in any case.

    The value for a line is True if its names are in another order.
    """
    named_fields = [field for field, name in zip(fields, header, strict=False) if _get_key(name)]
    if not named_fields or not len(lines):
        return {}
    # Any named column of such a row has one of the names, so only the smallest is searched.
    text = min(named_fields, key=_estimate_search_cost).cast(pa.string())
    names = {(name or "").strip(_IGNORED_CHARACTERS).lower() for name in header} - {""}
    data = get_data_bytes(text).decode().lower()
    # A search for one character is much faster, and rules out most names in a column of numbers.
    if not any(name[0] in data and name in data for name in names):
        return {}
    values = pc.utf8_lower(pc.utf8_trim(text, _IGNORED_CHARACTERS))
    indices = pc.indices_nonzero(pc.is_in(values, pa.array(names, pa.string())))
    for field in named_fields:
        text = field.take(indices).cast(pa.string())
        values = pc.utf8_lower(pc.utf8_trim(text, _IGNORED_CHARACTERS))
        indices = indices.filter(pc.is_in(values, pa.array(names, pa.string())))
    expected_keys = list(map(_get_key, header))
    texts = (field.take(indices).cast(pa.string()) for field in fields[: len(header)])
    rows = zip(*(text.to_pylist() for text in texts), strict=True)
    is_reordered_by_line = {}
    for line, row in zip(lines.take(indices).to_pylist(), rows, strict=True):
        keys = list(map(_get_key, row))
        if sorted(keys) == sorted(expected_keys):
            is_reordered_by_line[line] = keys != expected_keys
    return is_reordered_by_line


def _estimate_search_cost(field: pa.Array) -> tuple[bool, int]:
    return field.type != pa.string(), field.get_total_buffer_size()


def _get_key(name: str | None) -> str:
    return normalize_name((name or "").strip(_IGNORED_CHARACTERS))
