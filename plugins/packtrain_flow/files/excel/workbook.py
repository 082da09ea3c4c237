"""Opening an .xlsx or .xls workbook, and parsing a sheet of it with calamine."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO, StringIO
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetVisibleEnum,
    load_workbook,
)
lazy import xlrd

from packtrain.errors import TaskError
from packtrain_flow.files.excel.archive import list_sheet_parts, validate_unpacked_size

_COMPOUND_FILE_SIGNATURE = bytes.fromhex("D0CF11E0A1B11AE1")
_ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")
_PASSWORD_REASON = "it is protected by a password"
_CORRUPTION_ERRORS = (
    BadZipFile,
    CalamineError,
    EOFError,
    KeyError,
    NotImplementedError,  # an unknown ZIP compression method
    OverflowError,
    ParseError,
    UnicodeDecodeError,
    zlib.error,
)


def is_compound_file(path: Path) -> bool:
    """Return True for the container format of .xls and of encrypted .xlsx workbooks.

    `zipfile.is_zipfile` cannot distinguish the formats, since an .xls embeds its theme as a ZIP.
    """
    with path.open("rb") as stream:
        return stream.read(len(_COMPOUND_FILE_SIGNATURE)) == _COMPOUND_FILE_SIGNATURE


def list_sheets(path: Path) -> Mapping[str, str | None]:
    """Map each sheet's name to its part of the archive, or to None in an .xls workbook.

    Hidden sheets come last.
    """
    if not is_compound_file(path):
        with ZipFile(path) as archive:
            validate_unpacked_size(path, archive)
            return list_sheet_parts(archive)
    if _ENCRYPTED_STREAM_NAME in path.read_bytes():
        raise PasswordError
    with _open_workbook(path) as workbook:
        sheets = workbook.sheets_metadata
    sheets.sort(key=lambda sheet: sheet.visible != SheetVisibleEnum.Visible)
    return dict.fromkeys(sheet.name for sheet in sheets)


def parse_sheet(source: Path | bytes, name: str) -> CalamineSheet:
    """Parse all cells of the sheet `name` in the workbook `source`."""
    with _open_workbook(source) as workbook:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def read_xls_serials(path: Path, name: str) -> list[list[object]]:
    """Return the rows of the sheet `name` of an .xls, from cell A1, with dates as numbers."""
    try:
        with xlrd.open_workbook(
            path, logfile=StringIO(), on_demand=True, ignore_workbook_corruption=True
        ) as workbook:
            sheet = workbook.sheet_by_name(name)
            return [sheet.row_values(index) for index in range(sheet.nrows)]
    except Exception as error:  # xlrd raises arbitrary built-in errors for a corrupt file
        raise _build_error(path, str(error)) from None


@contextmanager
def translate_workbook_errors(path: Path) -> Iterator[None]:
    """Raise `TaskError` for a library error that indicates an unreadable workbook at `path`."""
    try:
        yield
    except PasswordError:
        raise _build_error(path, _PASSWORD_REASON) from None
    except _CORRUPTION_ERRORS as error:
        raise _build_error(path, str(error)) from None
    except BaseException as error:
        # A Rust panic is a `BaseException`, whose class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise _build_error(path, f"it is corrupt ({error})") from None


def _open_workbook(source: Path | bytes) -> CalamineWorkbook:
    if isinstance(source, bytes):
        return load_workbook(BytesIO(source))
    # calamine selects its parser by a path's extension, and by a stream's content. Only the
    # former reports why parsing failed.
    suffixes = (".xls",) if is_compound_file(source) else (".xlsx", ".xlsm")
    if source.suffix in suffixes:
        return load_workbook(source)
    with source.open("rb") as stream:
        return load_workbook(stream)


def _build_error(path: Path, reason: str) -> TaskError:
    first_line = reason.partition("\n")[0]
    return TaskError(f"{path} cannot be read as a workbook: {first_line}")
