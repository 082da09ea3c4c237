"""Loading the cells of a sheet."""

from collections.abc import Iterator
from datetime import time
from itertools import batched, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pyarrow as pa

from packtrain.errors import TaskError
from packtrain.expressions import types
from packtrain_flow.files.column_binding import MAX_COLUMNS
from packtrain_flow.files.excel.archive import (
    copy_with_one_sheet,
    read_first_rows,
    read_overlapping_chunks,
)
from packtrain_flow.files.excel.cells import Column, NegativeDate
from packtrain_flow.files.excel.sheet_xml import MAX_CELLS, SheetScanner, normalize_values
from packtrain_flow.files.excel.workbook import parse_sheet, read_xls_serials
from packtrain_flow.files.sheet_ranges import SheetRange
from packtrain_flow.files.text_block import TextBlock

_BLOCK_CELLS = 100_000


class Sheet:
    """The cells in `cell_range` of the sheet `name` of the workbook at `path`.

    `part` is the sheet's part of an .xlsx archive, or None for .xls. The sheet is empty until it is
    loaded.
    """

    def __init__(self, path: Path, name: str, part: str | None, cell_range: SheetRange) -> None:
        self.columns: dict[int, Column] = {}
        """The columns that are in both the range and the sheet's extent, by position from A."""
        self.row_numbers = pa.nulls(0, pa.int64())
        self._path = path
        self._name = name
        self._part = part
        self._range = cell_range
        self._positions = range(MAX_COLUMNS)[cell_range.left : cell_range.right]
        row_numbers = range(1, MAX_CELLS)[cell_range.top : cell_range.bottom]
        self._scanner = SheetScanner(path, row_numbers, self._positions)
        self._modified_xml: bytes | None = None
        self._serial_rows: list[list[Any]] | None = None

    @property
    def marked_rows(self) -> list[int]:
        """The ascending numbers of the rows in the range that were written as rows of NULLs."""
        return sorted(self._scanner.marked_rows)

    def load(self) -> None:
        """Run `load_in_steps` to completion."""
        for _ in self.load_in_steps():
            pass

    def load_in_steps(self) -> Iterator[None]:
        """Fill `columns` and `row_numbers`. This yields between steps to allow cancellation."""
        source: Path | bytes = self._path
        if self._part:
            with ZipFile(self._path) as archive:
                yield from self._scan_xml(archive, self._part)
                if self._modified_xml is not None:
                    source = copy_with_one_sheet(archive, self._part, self._modified_xml)
        cells = parse_sheet(source, self._name)
        if not cells.start:
            return
        _, first_position = cells.start
        positions = range(first_position, first_position + cells.width)
        self.columns = {position: Column() for position in positions if position in self._positions}
        all_rows = cells.iter_rows(preserve_errors=True, empty_as_none=True)
        rows = islice(all_rows, self._range.top, self._range.bottom)
        row_index = self._range.top
        for block in batched(rows, max(1, _BLOCK_CELLS // cells.width), strict=False):
            yield
            for position, values in zip(positions, zip(*block, strict=True), strict=True):
                if column := self.columns.get(position):
                    column.add_cells(self._restore_negative_dates(values, row_index, position))
            row_index += len(block)
        self.row_numbers = pa.arange(self._range.top + 1, row_index + 1)

    def ensure_formulas_have_results(self) -> None:
        """Raise if a formula in the range was never calculated."""
        if cell := self._scanner.uncalculated_cell:
            raise TaskError(
                f"{self._path}, cell {cell}: the formula has no saved result; "
                "open the file in a spreadsheet and save it"
            )

    def format_non_blank_rows(self) -> TextBlock:
        """Return the text of the rows that have a value, with a field for each column from A."""
        fields = [pa.nulls(len(self.row_numbers), pa.string())] * (max(self.columns, default=0) + 1)
        for position, column in self.columns.items():
            fields[position] = column.format_cells(types.STRING)
        return TextBlock(fields, self.row_numbers).drop_blank_rows()

    def _scan_xml(self, archive: ZipFile, part: str) -> Iterator[None]:
        """Scan the sheet, and set `_modified_xml` if calamine must not parse the original."""
        if self._range.bottom is None:
            for xml in read_overlapping_chunks(archive, part):
                self._scanner.scan_chunk(xml)
                yield
        else:
            # calamine always parses an entire sheet.
            self._modified_xml = read_first_rows(archive, part, self._range.bottom)
            self._scanner.scan_chunk(self._modified_xml)
        if self._scanner.has_irregular_values:
            self._modified_xml = normalize_values(self._modified_xml or archive.read(part))

    def _restore_negative_dates(
        self, cells: tuple[Any, ...], first_row_index: int, position: int
    ) -> tuple[Any, ...]:
        """calamine returns a time of day for every serial number below 1, even a negative one."""
        if self._part and not self._scanner.has_negative_values:
            return cells
        if time not in set(map(type, cells)):
            return cells
        if self._serial_rows is None:
            self._serial_rows = self._read_serials()
        restored = list(cells)
        for index, cell in enumerate(cells):
            if type(cell) is time:
                serial = self._serial_rows[first_row_index + index][position]
                if isinstance(serial, float) and serial < 0:
                    restored[index] = NegativeDate(serial)
        return tuple(restored)

    def _read_serials(self) -> list[list[Any]]:
        if not self._part:
            return read_xls_serials(self._path, self._name)
        with ZipFile(self._path) as archive:
            xml = self._modified_xml or archive.read(self._part)
            copy = copy_with_one_sheet(archive, self._part, xml, omit_styles=True)
        return parse_sheet(copy, self._name).to_python(skip_empty_area=False)
