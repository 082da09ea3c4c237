"""Checking that replacing a workbook would delete nothing except the write's target."""

from pathlib import Path
from zipfile import is_zipfile

import pyarrow.compute as pc
from xlsxwriter.utility import xl_col_to_name

from packtrain.errors import TaskError
from packtrain_flow.files.column_binding import normalize_name
from packtrain_flow.files.excel.sheet import Sheet
from packtrain_flow.files.excel.workbook import (
    is_compound_file,
    list_sheets,
    translate_workbook_errors,
)
from packtrain_flow.files.sheet_ranges import SheetRange

_HINT = "write another file, use 'mode: append', or delete this one in an earlier task"


def ensure_replaceable(path: Path, cell_range: SheetRange) -> None:
    """Raise if the workbook at `path` has another sheet, or a value outside `cell_range`.

    If `cell_range` names no sheet, its sheet is the first. A file that is no workbook is replaced.
    """
    if not path.is_file() or not (is_compound_file(path) or is_zipfile(path)):
        return
    with translate_workbook_errors(path):
        for index, (name, part) in enumerate(list_sheets(path).items()):
            is_target = index == 0
            if cell_range.sheet:
                is_target = normalize_name(name) == normalize_name(cell_range.sheet)
            if not is_target:
                raise _build_error(path, f"its sheet '{name}'")
            if cell_range.right is not None:
                _ensure_values_are_in_range(path, Sheet(path, name, part, SheetRange()), cell_range)


def _ensure_values_are_in_range(path: Path, sheet: Sheet, cell_range: SheetRange) -> None:
    sheet.load()
    rows = sheet.format_non_blank_rows()
    positions_in_range = range(len(rows.fields))[cell_range.left : cell_range.right]
    for position, text in enumerate(rows.fields):
        row_number = pc.min(rows.lines.filter(pc.invert(pc.utf8_is_space(text)))).as_py()
        if row_number and (position not in positions_in_range or row_number <= cell_range.top):
            cell = f"{xl_col_to_name(position)}{row_number}"
            raise _build_error(path, f"the cell {cell}, which is outside 'range'")


def _build_error(path: Path, lost_content: str) -> TaskError:
    return TaskError(
        f"{path}: writing would replace the workbook, and lose {lost_content}; {_HINT}"
    )
