"""Reading a sheet of an Excel workbook."""

from collections.abc import Generator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import TaskError, format_unknown_name
from packtrain.expressions import Family, types
from packtrain_flow.conversion.array_builders import nullify_where
from packtrain_flow.files.column_binding import (
    BoundColumn,
    bind_by_name,
    bind_by_position,
    get_header_names,
    normalize_name,
)
from packtrain_flow.files.excel.cells import Column
from packtrain_flow.files.excel.sheet import Sheet
from packtrain_flow.files.excel.workbook import list_sheets, translate_workbook_errors
from packtrain_flow.files.header_detection import (
    SAMPLE_ROWS,
    Row,
    bind_header,
    count_declared_names,
    find_header,
)
from packtrain_flow.files.settings import ReadFile
from packtrain_flow.files.sheet_ranges import SheetRange, build_driver_names, parse_range
from packtrain_flow.files.text_block import TextBlock
from packtrain_flow.files.text_reader import TextReader
from packtrain_sql.arrow.scalars import to_int_scalar

_BLOCK_ROWS = 32_768
_SAMPLE_DEPTH = 1000
"""The number of rows, including blank ones, in which the header is searched for."""


class ExcelReader(TextReader):
    """Selects a sheet of the workbook at `path`, and reads the table on it."""

    unit = "row"

    def __init__(self, path: Path, settings: ReadFile) -> None:
        self.path = path
        self._range = parse_range(settings.range) if settings.range else SheetRange()
        self._skip_rows = self._range.top + (settings.skip_rows or 0)
        self._first_position = 0
        if self._range.sheet:
            settings = settings.model_copy(update={"sheet": self._range.sheet})
        with translate_workbook_errors(path):
            self._sheet_parts = list_sheets(path)
            self._sheet_name, rows = self._select_sheet(settings)
        self.is_empty = not rows
        if rows:
            columns = self._locate_table(rows, settings)
        elif self._has_value_below_sample():
            raise TaskError(
                f"{path} starts with over {_SAMPLE_DEPTH:,} blank rows; set 'skip_rows'"
            )
        else:
            columns = bind_by_position(path, 0, settings)
        super().__init__(path, settings, columns)
        self.title_row_count = self._skip_rows - self._range.top
        if rows and settings.header:
            self.title_row_count -= 1
        self._marked_rows = pa.nulls(0, pa.int64())

    def _locate_table(self, rows: list[Row], settings: ReadFile) -> list[BoundColumn]:
        """Set `_first_position` and `_skip_rows` from the sampled `rows`, and bind the columns."""
        header_index = find_header(rows, settings)
        table = rows[header_index:]
        if self._range.left is not None:
            self._first_position = self._range.left
        elif settings.header or settings.lenient:
            self._first_position = min(row.indent for row in table)
        table = [row._replace(fields=row.fields[self._first_position :]) for row in table]
        first_row = table[0]
        if settings.lenient and not settings.by_position:
            header = [cell if settings.header else None for cell in first_row.fields]
            names = build_driver_names(header, get_header_names(settings).values())
            columns = bind_by_name(self.path, names, settings)
            self._skip_rows = first_row.line - 1
        else:
            columns = bind_header(
                self.path, self.unit, rows[:header_index] + table, header_index, settings
            )
        if settings.header:
            self._skip_rows = first_row.line
            column_count = len({column.position for column in columns})
            self.header_fields = first_row.fields[:column_count]
        return columns

    def find_null_records(self, block: TextBlock, blank_lines: pa.Array) -> pa.Array:
        return blank_lines.filter(pc.is_in(blank_lines, self._marked_rows))

    def exclude_header_values(self, block: TextBlock, lines: pa.Array) -> pa.Array:
        return lines.filter(pc.invert(pc.is_in(lines, self._marked_rows)))

    def read_blocks(self) -> Generator[TextBlock]:
        if self.is_empty:
            return
        column_count = len({column.position for column in self.columns})
        # Yielded between slow steps, to allow cancellation.
        empty_block = TextBlock([pa.nulls(0, pa.string())] * column_count, pa.nulls(0, pa.int64()))
        sheet = self._create_sheet(self._sheet_name, self._range.bottom)
        with translate_workbook_errors(self.path):
            for _ in sheet.load_in_steps():
                yield empty_block
        sheet.ensure_formulas_have_results()
        self._marked_rows = pa.array(sheet.marked_rows, pa.int64())
        row_count = len(sheet.row_numbers)
        fields = [pa.nulls(row_count, pa.string())] * column_count
        number_masks = {}
        for column in self.columns:
            if cells := sheet.columns.get(self._first_position + column.position):
                yield empty_block
                field = fields[column.position] = self._build_field(column, cells)
                if column.type.family is Family.NUMBER:
                    is_text = field.type == pa.string()
                    is_number = cells.find_numbers() if is_text else field.is_valid()
                    number_masks[column.position] = is_number
        row_errors = self._find_row_errors(sheet, column_count)
        table = TextBlock(fields, sheet.row_numbers, row_errors, number_masks)
        for start in range(0, row_count, _BLOCK_ROWS):
            yield table.take(pa.arange(start, min(start + _BLOCK_ROWS, row_count)))
        # calamine ends a sheet at its last non-empty cell.
        last_row_number = to_int_scalar(self._skip_rows + row_count)
        trailing_rows = self._marked_rows.filter(pc.greater(self._marked_rows, last_row_number))
        for start in range(0, len(trailing_rows), _BLOCK_ROWS):
            lines = trailing_rows.slice(start, _BLOCK_ROWS)
            yield TextBlock([pa.nulls(len(lines), pa.string())] * column_count, lines)

    def _build_field(self, column: BoundColumn, cells: Column) -> pa.Array:
        values = cells.get_values(column.type)
        if values is not None:
            return values
        text = cells.format_cells(column.type)
        if not self.settings.lenient or not cells.errors:
            return text
        is_error = pa.array([index in cells.errors for index in range(len(text))], pa.bool_())
        return nullify_where(text, is_error)

    def _has_value_below_sample(self) -> bool:
        """Search the entire range of a sheet whose sampled rows are all blank."""
        if self._range.bottom is not None and self._range.bottom < self._skip_rows + _SAMPLE_DEPTH:
            return False
        with translate_workbook_errors(self.path):
            return len(self._load_non_blank_rows(self._sheet_name, self._range.bottom).lines) > 0

    def _create_sheet(self, name: str, bottom: int | None) -> Sheet:
        cell_range = self._range._replace(top=self._skip_rows, bottom=bottom)
        return Sheet(self.path, name, self._sheet_parts[name], cell_range)

    def _load_non_blank_rows(self, name: str, bottom: int | None) -> TextBlock:
        sheet = self._create_sheet(name, bottom)
        sheet.load()
        sheet.ensure_formulas_have_results()
        return sheet.format_non_blank_rows()

    def _find_row_errors(self, sheet: Sheet, column_count: int) -> pa.Array | None:
        """Return a message for each row that has an invalid cell, or a value outside the table."""
        errors: dict[int, str] = {}
        if self.settings.long_rows != "cut":
            reason = "a cell is filled beside the table; set 'skip_rows', or 'long_rows: cut'"
            for position, cells in sheet.columns.items():
                if position - self._first_position not in range(column_count):
                    is_filled = pc.invert(pc.utf8_is_space(cells.format_cells(types.STRING)))
                    errors |= dict.fromkeys(pc.indices_nonzero(is_filled).to_pylist(), reason)
        for column in self.columns:
            if column_cells := sheet.columns.get(self._first_position + column.position):
                errors |= self._describe_invalid_cells(column.name, column_cells)
        if not errors:
            return None
        return pa.array(map(errors.get, range(len(sheet.row_numbers))), pa.string())

    def _describe_invalid_cells(self, name: str, cells: Column) -> dict[int, str]:
        """Return a message for each invalid cell of the column `name`, by row index."""
        messages = {}
        for index, serial in cells.invalid_dates.items():
            if serial not in self.settings.null_values:
                messages[index] = (
                    f"column '{name}' contains the date number {serial}, which is before Excel's "
                    "first date; store it as text"
                )
        if not self.settings.lenient:
            for index, error_text in cells.errors.items():
                if error_text not in self.settings.null_values:
                    messages[index] = f"column '{name}' contains the error {error_text}"
        return messages

    def _select_sheet(self, settings: ReadFile) -> tuple[str, list[Row]]:
        """Return the name and sampled rows of the requested sheet, or the first with a table."""
        names = [name for name in self._sheet_parts if _matches_sheet_setting(name, settings)]
        if not names:
            raise TaskError(
                f"{self.path}: {format_unknown_name('sheet', settings.sheet, self._sheet_parts)}"
            )
        if len(names) == 1:
            return names[0], self._sample_rows(names[0])
        binds_by_name = settings.columns and settings.header and not settings.by_position
        single_column_sheet = None
        for name in names:
            rows = self._sample_rows(name)
            if binds_by_name:
                if any(count_declared_names(row, settings) for row in rows):
                    return name, rows
            elif any(len(row.values) > 1 for row in rows):
                if single_column_sheet:
                    raise TaskError(
                        f"{self.path}: the table may be on the sheet '{single_column_sheet}' "
                        f"or '{name}'; set 'sheet'"
                    )
                return name, rows
            elif len(rows) > 1:
                single_column_sheet = single_column_sheet or name
        name = single_column_sheet or names[0]
        return name, self._sample_rows(name)

    def _sample_rows(self, name: str) -> list[Row]:
        """Return the first rows of the sheet `name` that are not blank."""
        bottom = self._skip_rows + _SAMPLE_DEPTH
        block = self._load_non_blank_rows(name, min(bottom, self._range.bottom or bottom))
        cells = zip(*(field[:SAMPLE_ROWS].to_pylist() for field in block.fields), strict=True)
        rows = map(Row, block.lines[:SAMPLE_ROWS].to_pylist(), map(list, cells), strict=False)
        return [row for row in rows if row.values]


def _matches_sheet_setting(name: str, settings: ReadFile) -> bool:
    requested = normalize_name(settings.sheet)
    if requested in ("", normalize_name(name)):
        return True
    # Microsoft's drivers replace a point in a name with `#`.
    return bool(settings.lenient) and requested == normalize_name(name.replace(".", "#"))
