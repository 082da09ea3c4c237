"""Selecting a file's format, and creating its reader or writer. Each format is imported lazily."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from packtrain.errors import NotFoundError, TaskError
from packtrain_flow.files.column_binding import bind_by_position, build_schema
from packtrain_flow.files.compression import (
    COMPRESS_HINT,
    DECOMPRESS_HINT,
    reject_compressed_content,
    reject_compressed_suffix,
)
from packtrain_flow.files.reader import EmptyReader, Reader
from packtrain_flow.files.settings import Format, ReadFile, WriteFile
from packtrain_flow.files.writer import Writer
lazy from packtrain_flow.files.delimited.reader import DelimitedReader
lazy from packtrain_flow.files.delimited.writer import DelimitedWriter
lazy from packtrain_flow.files.excel.appender import ExcelAppender
lazy from packtrain_flow.files.excel.reader import ExcelReader
lazy from packtrain_flow.files.excel.writer import ExcelWriter
lazy from packtrain_flow.files.fixed_width import FixedWidthReader
lazy from packtrain_flow.files.json_lines import JsonLinesReader
lazy from packtrain_flow.files.parquet import ParquetReader, ParquetWriter
lazy from packtrain_flow.files.text_writers import FixedWidthWriter, JsonLinesWriter

_WRITABLE_SUFFIXES: frozendict[str, Format] = frozendict(
    {
        ".xlsx": "excel",
        ".parquet": "parquet",
        ".pq": "parquet",
        ".jsonl": "jsonl",
        ".ndjson": "jsonl",
    }
)
_READ_ONLY_SUFFIXES: frozendict[str, Format] = frozendict(
    {".xls": "excel", ".xlsm": "excel", ".json": "jsonl"}
)
_UNSUPPORTED_SUFFIXES = frozenset({".avro", ".ods", ".orc", ".tar", ".xlsb", ".xml"})
_TEXT_FORMATS = ("csv", "fixed", "jsonl")
_FORMATS_BY_SETTING = frozendict(
    encoding=_TEXT_FORMATS,
    line_end=_TEXT_FORMATS,
    delimiter=("csv",),
    quote=("csv",),
    escape=("csv",),
    quote_all=("csv",),
    quote_columns=("csv",),
    double_quotes=("csv",),
    preamble=("csv", "fixed"),
    raw_line=("csv", "fixed"),
    escape_formulas=("csv", "excel"),
    null_value=("csv", "fixed"),
    widths=("fixed",),
    width_unit=("fixed",),
    repeated_header=("csv", "fixed", "excel"),
    sheet=("excel",),
    range=("excel",),
    lenient=("csv", "fixed", "excel"),
    by_position=("csv", "fixed", "excel"),
    zero_for_empty=(*_TEXT_FORMATS, "excel"),
    skip_rows=(*_TEXT_FORMATS, "excel"),
    skip_footer=(*_TEXT_FORMATS, "excel"),
    null_values=(*_TEXT_FORMATS, "excel"),
    trim=(*_TEXT_FORMATS, "excel"),
)
"""The formats to which each setting applies. An unlisted setting applies to all formats."""
_LENIENT_DEFAULTS = frozendict(
    short_rows="pad",
    blank_rows="keep",
    repeated_header="keep",
    trim=False,
    skip_rows=0,
    skip_footer=0,
)
_EMPTY_HINT = "set allow_empty: true if that means no rows"


def open_reader(path: Path, settings: ReadFile) -> Reader:
    """Sample the file at `path`, bind the columns of `settings`, and return its reader."""
    if settings.format is None:  # otherwise the content decides, as for `data.parquet.gzip`
        reject_compressed_suffix(path, DECOMPRESS_HINT)
    has_widths = any(column.width for column in settings.columns.values())
    file_format = _select_format(
        path, settings, _WRITABLE_SUFFIXES | _READ_ONLY_SUFFIXES, has_widths
    )
    if not path.exists():
        raise NotFoundError(f"the file {path} does not exist")
    if not path.is_file():
        raise TaskError(f"{path} is not a file")
    reject_compressed_content(path, is_workbook=file_format == "excel")
    if settings.lenient:
        defaults = _LENIENT_DEFAULTS | {"long_rows": "cut" if file_format == "excel" else "merge"}
        unset_keys = defaults.keys() - settings.model_fields_set
        settings = settings.model_copy(update={key: defaults[key] for key in unset_keys})
    reader = _create_reader(path, settings, file_format)
    if reader.is_empty:
        _ensure_empty_is_allowed(reader, settings)
    return reader


def _ensure_empty_is_allowed(reader: Reader, settings: ReadFile) -> None:
    """A failed export often leaves an empty file, which must not be read as an empty table."""
    if settings.allow_empty:
        return
    if reader.expects_header and not settings.lenient:
        reason = "it has no header"
    elif settings.allow_empty is False:
        reason = "it has no rows, and an empty source may not replace a table or file"
    else:
        return
    raise NotFoundError(f"{reader.path} is empty: {reason}; {_EMPTY_HINT}")


def _create_reader(path: Path, settings: ReadFile, file_format: Format) -> Reader:
    if file_format in ("excel", "parquet") and not path.stat().st_size:
        if not settings.allow_empty:
            raise NotFoundError(f"{path} is empty: it has 0 bytes; {_EMPTY_HINT}")
        return EmptyReader(path, build_schema(bind_by_position(path, 0, settings)))
    match file_format:
        case "csv":
            return DelimitedReader(path, settings)
        case "fixed":
            return FixedWidthReader(path, settings)
        case "jsonl":
            return JsonLinesReader(path, settings)
        case "excel":
            return ExcelReader(path, settings)
        case "parquet":
            return ParquetReader(path, settings)


def prepare_writer(
    target: Path, schema: pa.Schema, settings: WriteFile, *, append: bool = False
) -> Writer:
    """Validate that `schema` can be written or appended to `target`, and return the writer.

    No file is changed until `Writer.open`.
    """
    reject_compressed_suffix(target, COMPRESS_HINT)
    file_format = _select_format(target, settings, _WRITABLE_SUFFIXES, bool(settings.widths))
    if target.is_dir():
        raise TaskError(f"{target} is a directory; set 'file' to a file in it")
    if append and file_format == "parquet":
        raise TaskError(f"{target}: the format parquet cannot be appended to; write a new file")
    match file_format:
        case "csv":
            return DelimitedWriter(target, schema, settings, append)
        case "fixed":
            return FixedWidthWriter(target, schema, settings, append)
        case "jsonl":
            return JsonLinesWriter(target, schema, settings, append)
        case "excel" if append:
            return ExcelAppender(target, schema, settings)
        case "excel":
            return ExcelWriter(target, schema, settings)
        case "parquet":
            return ParquetWriter(target, schema, settings)


def _select_format(
    path: Path,
    settings: ReadFile | WriteFile,
    formats_by_suffix: Mapping[str, Format],
    has_widths: bool,
) -> Format:
    """Return the format of `path`. Raise if it is unsupported, or a setting does not apply."""
    suffix = path.suffix.lower()
    file_format = settings.format or formats_by_suffix.get(suffix)
    if file_format is None:
        if suffix in _UNSUPPORTED_SUFFIXES or suffix in _READ_ONLY_SUFFIXES:
            verb = "read" if isinstance(settings, ReadFile) else "written"
            hint = "use .csv, .xlsx, .parquet or .jsonl, or set 'format'"
            raise TaskError(f"{path}: {suffix} files cannot be {verb}; {hint}")
        file_format = "fixed" if has_widths else "csv"
    for key, field in type(settings).model_fields.items():
        if key in _FORMATS_BY_SETTING and file_format not in _FORMATS_BY_SETTING[key]:
            default = field.get_default(call_default_factory=True)
            value = getattr(settings, key)
            is_disabled = default is None and value is False
            if value != default and not is_disabled:
                raise TaskError(f"{path}: '{key}' does not apply to the format {file_format}")
    return file_format
