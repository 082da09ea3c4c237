"""Detecting the header in a sample of a table's first rows, below any title rows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packtrain.errors import TaskError
from packtrain_flow.files.column_binding import (
    BoundColumn,
    bind_by_name,
    bind_by_position,
    get_header_names,
    normalize_name,
)
from packtrain_flow.files.settings import ReadFile

SAMPLE_ROWS = 60
_MAX_PROSE_TITLES = 3
"""The most rows that are skipped as a title if no numbers distinguish them from the table."""
NUMERIC_TEXT = re.compile(r"[\W_]*\d[\d\W]*")
"""Matches digits with any punctuation and no letters, such as an amount or a date."""


class Row(NamedTuple):
    """The `fields` of the row that starts on `line`, and its `error` if it is malformed."""

    line: int
    fields: list[str | None]
    error: str | None = None

    @property
    def values(self) -> list[str]:
        """The fields that are not blank."""
        return [field for field in self.fields if field and not field.isspace()]

    @property
    def is_blank(self) -> bool:
        """True if the row has no `values`."""
        return not "".join(filter(None, self.fields)).strip()

    @property
    def indent(self) -> int:
        """The number of leading blank fields."""
        return self.fields.index(self.values[0])

    @property
    def width(self) -> int:
        """The number of fields, excluding trailing blank ones."""
        width = len(self.fields)
        while width and not (self.fields[width - 1] or "").strip():
            width -= 1
        return width


def count_declared_names(row: Row, settings: ReadFile) -> int:
    """Return how many of the columns declared in `settings` are named in `row`."""
    declared_names = set(map(normalize_name, get_header_names(settings).values()))
    if not declared_names:
        return 0
    return len(declared_names.intersection(map(normalize_name, row.fields)))


def find_header(rows: Sequence[Row], settings: ReadFile) -> int:
    """Return the index of the header in `rows`, none of which is blank; 0 if there is no header."""
    if settings.skip_rows is not None or not settings.header or settings.by_position:
        return 0
    if settings.columns:
        has_all_names = count_declared_names(rows[0], settings) == len(settings.columns)
        if has_all_names and len(rows[0].values) > 1:
            return 0
        name_counts = [count_declared_names(row, settings) for row in rows]
        if max_count := max(name_counts):
            first, *others = (
                index for index, count in enumerate(name_counts) if count == max_count
            )
            # A title may be equal to the name of the only declared column.
            if others and len(rows[first].values) == 1 and rows[others[0]].width > 1:
                return others[0]
            return first
    value_counts = [len(row.values) for row in rows]
    widest_index = value_counts.index(max(value_counts))
    if widest_index and _is_header_below_title(rows, widest_index):
        return widest_index
    return 0


def _is_header_below_title(rows: Sequence[Row], index: int) -> bool:
    """A row of words is a header if a blank line precedes it, or a row with numbers follows it."""
    row = rows[index]
    titles = rows[:index]
    has_gaps = len(row.values) < row.width - row.indent
    if row.error or has_gaps or any(map(NUMERIC_TEXT.fullmatch, row.values)):
        return False
    # A header whose first column has no name has fewer values than its data, but is not a title.
    if any(title.indent and title.width >= row.width for title in titles):
        return False
    if row.line > titles[-1].line + 1 and all(len(title.values) <= 2 for title in titles):
        # The line numbers also differ if the last title has a multi-line value.
        return not any("\n" in value or "\r" in value for value in titles[-1].values)
    if index + 1 == len(rows):
        return False
    has_numbers_below = any(map(NUMERIC_TEXT.fullmatch, rows[index + 1].values))
    return has_numbers_below and all(title.width == 1 for title in titles)


def _may_be_data(titles: Sequence[Row], table: Sequence[Row], has_declared_names: bool) -> bool:
    """Return True if `titles` may be data, which skipping to the header `table[0]` would lose."""
    header, *data_rows = table
    if has_declared_names:
        return bool(data_rows) and _have_shape_of_data(titles, header, data_rows[0])
    if _is_numeric_table(titles):
        return True
    # In a list of one column, a value that contains a delimiter resembles a header.
    narrow_count = sum(len(row.fields) < header.width for row in data_rows)
    if 2 * narrow_count > len(data_rows):
        return True
    if len(titles) == 1 or any(map(_find_number_positions, data_rows)):
        return False
    is_word_list = all(len(title.values) == len(title.values[0].split()) == 1 for title in titles)
    return is_word_list or len(titles) > max(_MAX_PROSE_TITLES, len(data_rows))


def _have_shape_of_data(titles: Sequence[Row], header: Row, data_row: Row) -> bool:
    """Return True if each of `titles` is as wide as `header`, with numbers where `data_row` has."""
    if len(titles) == 1 and header.width <= 2:  # a caption, or a label and its value
        return False
    number_positions = _find_number_positions(data_row)
    return all(
        len(title.values) == len(header.values)
        and _find_number_positions(title) == number_positions
        and (number_positions or header.width > 2 or len(titles) > _MAX_PROSE_TITLES)
        for title in titles
    )


def _is_numeric_table(rows: Sequence[Row]) -> bool:
    """Return True if `rows` are a header of words, above several rows with a column of numbers."""
    header, *data_rows = rows
    if len(data_rows) < 2 or _find_number_positions(header):
        return False
    if any(len(row.values) != len(header.values) for row in data_rows):
        return False
    return bool(set.intersection(*map(_find_number_positions, data_rows)))


def _find_number_positions(row: Row) -> set[int]:
    return {index for index, field in enumerate(row.fields) if NUMERIC_TEXT.fullmatch(field or "")}


def bind_header(
    path: Path, unit: str, rows: Sequence[Row], header_index: int, settings: ReadFile
) -> list[BoundColumn]:
    """Bind the columns of the table whose header, or first row, is `rows[header_index]`.

    `unit` is "line" or "row", for error messages.
    """
    header = rows[header_index]
    if not settings.header or (settings.by_position and settings.columns):
        return bind_by_position(path, len(header.fields), settings)
    location = f"{path}, {unit} {header.line}"
    if header.error:
        raise TaskError(f"{location}: {header.error}")
    columns = bind_by_name(path, header.fields[: header.width], settings)
    hint = "set 'skip_rows' to the number of rows above the header"
    if header_index:
        previous = rows[header_index - 1]
        if previous.line + 1 == header.line and len(previous.values) >= len(header.values):
            raise TaskError(f"{location}: the row above this header looks like data; {hint}")
        if _may_be_data(rows[:header_index], rows[header_index:], bool(settings.columns)):
            raise TaskError(
                f"{location}: this may be the header, but the rows above it may be data; {hint}, "
                "or to 0 if the table starts at the top"
            )
    if settings.skip_rows is None and not settings.columns:
        table = rows[header_index:]
        for position in range(1, header.width):
            is_unnamed = not (header.fields[position] or "").strip()
            if is_unnamed and any(any(row.fields[position : position + 1]) for row in table):
                raise TaskError(f"{location}: column {position + 1} has no name; {hint}, even if 0")
    return columns
