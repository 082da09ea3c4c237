"""Editing the `<row>` elements of a sheet's XML, for an append beside existing cells."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from xlsxwriter.utility import xl_col_to_name

from packtrain_flow.files.sheet_ranges import parse_column_letters

_ROW_START = re.compile(r"<row\b([^>]*?)/?>")
_CELL = re.compile(r"<c\b([^>]*?)(/>|>.*?</c>)", re.DOTALL)
_REFERENCE = re.compile(r"""\sr=["']([A-Z]*)(\d+)["']""")
_POSITION_ATTRIBUTE = re.compile(r"""\s(?:r|spans)=["'][^"']*["']""")
_COMMENT = re.compile("<!--.*?-->")


class SheetRow(NamedTuple):
    """A `<row>` element. `attributes` has all but its number and its span of columns."""

    number: int
    attributes: str
    content: str

    def format_xml(self) -> str:
        """Return the element's XML."""
        return f'<row r="{self.number}"{self.attributes}>{self.content}</row>'

    def has_content(self) -> bool:
        """Return True if a cell has a value or a formula, and not only formatting."""
        return bool(re.search(r"<(?:v|is|f)\b", self.content))

    def find_formula(self, positions: Collection[int]) -> str | None:
        """Return the reference of a cell at one of `positions` that has a formula, or None."""
        for position, xml in self._iterate_cells():
            if position in positions and re.search(r"<f\b", xml):
                return f"{xl_col_to_name(position)}{self.number}"
        return None

    def merge_cells(self, other: SheetRow) -> SheetRow:
        """Return this row with the cells of `other`, which replace those at the same positions."""
        cells = dict(self._iterate_cells()) | dict(other._iterate_cells())
        comments = _COMMENT.findall(_CELL.sub("", self.content + other.content))
        ordered_cells = [cells[position] for position in sorted(cells)]
        return self._replace(content="".join(comments + ordered_cells))

    def _iterate_cells(self) -> Iterator[tuple[int, str]]:
        """Yield the position and XML of each cell, with the reference that it may have omitted."""
        position = -1
        for cell in _CELL.finditer(self.content):
            if reference := _REFERENCE.search(cell[1]):
                position = parse_column_letters(reference[1]) - 1
                yield position, cell[0]
            else:
                position += 1
                yield position, f'<c r="{xl_col_to_name(position)}{self.number}"{cell[1]}{cell[2]}'


def split_rows(xml: str, last_row: int) -> tuple[str, dict[int, SheetRow]]:
    """Return `xml` up to the end of the row `last_row`, and the later rows by number."""
    prefix_length = len(xml)
    rows = {}
    number = 0
    for start_tag in _ROW_START.finditer(xml):
        reference = _REFERENCE.search(start_tag[1])
        number = int(reference[2]) if reference else number + 1
        if number <= last_row:
            continue
        prefix_length = min(prefix_length, start_tag.start())
        content = ""
        if not start_tag[0].endswith("/>"):
            content = xml[start_tag.end() : xml.index("</row>", start_tag.end())]
        rows[number] = SheetRow(number, _POSITION_ATTRIBUTE.sub("", start_tag[1]), content)
    return xml[:prefix_length], rows
