"""Scanning the XML of a sheet for what calamine would misread or omit, and correcting it."""

import re
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import contains_pattern
from packtrain_flow.files.excel.null_rows import find_marked_rows
from packtrain_flow.files.sheet_ranges import parse_column_letters

MAX_CELLS = 50_000_000
_NON_EMPTY_CELL_PAST_Z = re.compile(rb' r="([A-Z]{2,3})\d+"[^<>]*(?<!/)>')
_CELL_REFERENCE = re.compile(rb' r="([A-Z]+)(\d+)"')
_FORMULA_WITHOUT_RESULT = re.compile(rb"</(?:\w+:)?f>(?:<(?:\w+:)?v ?/>|<v></v>)?</(?:\w+:)?c>")
_NEGATIVE_VALUE = r">\s*-"
_VALUE_START = r"<(?:\w+:)?v(?:\s[^<>/]*)?>"
_MARKUP_AHEAD = r"[^<]*?(?:<[!?]|&#)"
_VALUE_CONTENT = r"(?:[^<]++|<!\[CDATA\[.*?]]>|<!--.*?-->|<\?.*?\?>)*+"
_VALUE_WITH_MARKUP = re.compile(
    rf"({_VALUE_START})(?={_MARKUP_AHEAD})({_VALUE_CONTENT})".encode(), re.DOTALL
)
_INLINE_STRING_WITH_VALUE = re.compile(
    rf't="inlineStr"([^<>]*>{_VALUE_START}[^<]*</(?:\w+:)?v></)'.encode()
)
_IRREGULAR_VALUE = rf'{_VALUE_START}{_MARKUP_AHEAD}|t="inlineStr"[^<>]*>{_VALUE_START}'


class SheetScanner:
    """Inspects the XML of a sheet of the workbook at `path`, one overlapping chunk at a time.

    `marked_rows` and `uncalculated_cell` are limited to `row_numbers` and to the columns at
    `positions`.
    """

    def __init__(self, path: Path, row_numbers: range, positions: range) -> None:
        self.has_irregular_values = False
        """True if the XML needs `normalize_values`."""
        self.has_negative_values = False
        self.marked_rows: set[int] = set()
        """The numbers of the rows that were written as rows of NULLs."""
        self.uncalculated_cell: str | None = None
        """The reference of the first formula with no saved result, which is read as empty."""
        self._path = path
        self._row_numbers = row_numbers
        self._positions = positions
        self._last_column = "Z"
        self._row_count = 0

    def scan_chunk(self, xml: bytes) -> None:
        """Update the attributes from the chunk `xml`. Raise if the sheet spans too many cells."""
        rare_patterns = [_build_wider_cell_pattern(self._last_column), _IRREGULAR_VALUE]
        if not self.has_negative_values:
            rare_patterns.append(_NEGATIVE_VALUE)
        if contains_pattern(xml, "|".join(rare_patterns)):  # one search suffices for most chunks
            self._update_last_column(xml)
            self.has_negative_values |= contains_pattern(xml, _NEGATIVE_VALUE)
            self.has_irregular_values |= contains_pattern(xml, _IRREGULAR_VALUE)
        self._validate_extent(xml)
        marked_rows = find_marked_rows(xml, self._positions)
        self.marked_rows.update(number for number in marked_rows if number in self._row_numbers)
        if not self.uncalculated_cell and b"f>" in xml:
            self.uncalculated_cell = self._find_uncalculated_cell(xml)

    def _update_last_column(self, xml: bytes) -> None:
        if contains_pattern(xml, _build_wider_cell_pattern(self._last_column)):
            columns = map(bytes.decode, set(_NON_EMPTY_CELL_PAST_Z.findall(xml)))
            self._last_column = max([self._last_column, *columns], key=parse_column_letters)

    def _validate_extent(self, xml: bytes) -> None:
        """calamine allocates every cell up to the farthest one."""
        if last_cell := _find_cell_before(xml, xml.rfind(b"c>")):
            self._row_count = max(self._row_count, int(last_cell[2]))
        column_count = parse_column_letters(self._last_column)
        if column_count * self._row_count > MAX_CELLS:
            extent = f"{self._row_count:,} rows by {column_count:,} columns"
            raise TaskError(
                f"{self._path}: the sheet spans {extent}; the limit is {MAX_CELLS:,} cells"
            )

    def _find_uncalculated_cell(self, xml: bytes) -> str | None:
        for formula in _FORMULA_WITHOUT_RESULT.finditer(xml):
            cell = _find_cell_before(xml, formula.start())
            if not cell or int(cell[2]) not in self._row_numbers:
                continue
            if parse_column_letters(cell[1].decode()) - 1 not in self._positions:
                continue
            cell_xml = xml[xml.rfind(b"<", 0, cell.start()) : formula.start()]
            if b't="str"' not in cell_xml:  # the result of a text formula may be the empty string
                return (cell[1] + cell[2]).decode()
        return None


def normalize_values(xml: bytes) -> bytes:
    """Return the sheet `xml` with each `<v>` element as plain text of a type that calamine reads.

    calamine ends a value at CDATA, a comment or a character reference, and ignores the `<v>` of an
    inline string.
    """
    xml = _VALUE_WITH_MARKUP.sub(_flatten_value, xml)
    return _INLINE_STRING_WITH_VALUE.sub(rb't="str"\1', xml)


def _build_wider_cell_pattern(letters: str) -> str:
    """Return a pattern for a non-empty cell to the right of the column `letters`."""
    columns = [f"[A-Z]{{{length}}}" for length in range(len(letters) + 1, 4)]
    for index, letter in enumerate(letters):
        if letter != "Z":
            columns.append(
                f"{letters[:index]}[{chr(ord(letter) + 1)}-Z]{'[A-Z]' * len(letters[index + 1 :])}"
            )
    return rf' r="(?:{"|".join(columns)})\d+"(?:[^<>]*[^<>/])?>'


def _flatten_value(value: re.Match[bytes]) -> bytes:
    text = ElementTree.fromstring(b"<v>%s</v>" % value[2]).text or ""
    return value[1] + escape(text, {"\r": "&#13;"}).encode()


def _find_cell_before(xml: bytes, offset: int) -> re.Match[bytes] | None:
    if offset <= 0:
        return None
    return _CELL_REFERENCE.match(xml, xml.rfind(b' r="', 0, offset))
