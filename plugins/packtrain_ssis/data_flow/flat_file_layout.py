"""Reads the file layout from a flat file connection manager."""

import re
from typing import NamedTuple

from packtrain.errors import ExpressionError
from packtrain.expressions import types
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node, unescape
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.diagnostics import ConnectionManager
from packtrain_ssis.translation.output_values import Setting, create_expression, format_operand

LINE_ENDS = ("\r\n", "\n", "\r")
_FORMATS = {"Delimited": "Delimited", "FixedWidth": "FixedWidth", "RaggedRight": "RaggedRight"}
_NAMED_CHARACTERS = {"{CR}": "\r", "{LF}": "\n", "{t}": "\t", "<none>": ""}
_COLUMN_ATTRIBUTES = (
    "DTSID",
    "CreationName",
    "Description",
    "DataType",
    "DataPrecision",
    "DataScale",
)


class FileColumn(NamedTuple):
    """A column of a flat file, with the `delimiter` that ends it."""

    name: str
    width: int | None
    """Set in a fixed-width file, where only the last column may have none."""
    delimiter: str
    is_quoted: bool


class FlatFileLayout:
    """The path, encoding, delimiters and columns of the flat file `manager`.

    Raises `UnsupportedError` for a layout that a `read` or `write` step cannot express.
    """

    def __init__(self, manager: ConnectionManager, context: TranslationContext) -> None:
        self._manager = manager
        self._context = context
        self._data = manager.data
        try:
            self._read(self._data)
        except UnsupportedError:
            self._data.ignore_all()
            raise

    def _read(self, data: Node) -> None:
        data.ignore("AlwaysCheckForRowDelimiters", "ConnectRetryCount", "ConnectRetryInterval")
        data.ignore("FileUsageType", "Retain")
        self.path = self._context.get_connection_string(self._manager)
        self.locale = data.parse_integer("LocaleID", self._get_constant("LocaleID", "0"))
        self.has_header = self._get_boolean("ColumnNamesInFirstDataRow")
        self.is_unicode = self._context.get_flag(self._manager.node, "Unicode", data)
        self.encoding = self._get_encoding()
        self.header_rows_to_skip = self._get_count("HeaderRowsToSkip")
        self.data_rows_to_skip = self._get_count("DataRowsToSkip")
        self.quote = self._get_delimiter("TextQualifier")
        file_format = data.parse_choice(
            "Format", self._get_constant("Format", "Delimited"), _FORMATS
        )
        nodes = data.get_children("FlatFileColumns", "FlatFileColumn")
        columns = [_read_column(node, file_format) for node in nodes]
        if not columns:
            raise data.create_error(f"the connection manager '{self._manager.name}' has no columns")
        self.columns = columns
        row_delimiter = self._get_delimiter("RowDelimiter")
        self.line_end = ""
        if not columns[-1].width:
            self.line_end = columns[-1].delimiter or row_delimiter or "\r\n"
        self.header_line_end = self._get_delimiter("HeaderRowDelimiter")
        self.is_fixed = columns[0].width is not None or (len(columns) == 1 and not self.quote)
        if not any(column.is_quoted for column in columns):
            self.quote = ""
        self.delimiter = next((column.delimiter for column in columns[:-1]), "")
        self._validate_delimiters()

    def _validate_delimiters(self) -> None:
        leading_columns = self.columns[:-1]
        location = self._data.location
        if any((column.width is not None) != self.is_fixed for column in leading_columns):
            raise UnsupportedError("flat file with both widths and delimiters", "", location)
        if self.is_fixed:
            return
        if len({column.delimiter for column in leading_columns}) > 1:
            raise UnsupportedError("flat file with more than one column delimiter", "", location)
        if leading_columns and (not self.delimiter or re.search("[\r\n]", self.delimiter)):
            raise UnsupportedError("unsupported column delimiter", repr(self.delimiter), location)
        if len(self.quote) > 1 or not self.quote.isascii() or self.quote.isspace():
            raise UnsupportedError("unsupported value of TextQualifier", repr(self.quote), location)

    def _get_setting(self, name: str, default: str = "") -> Setting:
        return self._context.get_setting(self._manager.node, name, self._data.get(name) or default)

    def _get_constant(self, name: str, default: str = "") -> str:
        return self._context.get_constant(self._manager.node, name, self._data.get(name) or default)

    def _get_boolean(self, name: str) -> bool | str:
        """Return the property `name` as a Boolean, or as the text of a Boolean expression."""
        value = self._get_setting(name, "False")
        if isinstance(value, str):
            return self._data.parse_flag(name, value)
        return f"(DT_BOOL){format_operand(value)}"

    def _get_delimiter(self, name: str) -> str:
        return _decode_delimiter(self._get_constant(name))

    def _get_count(self, name: str) -> int | str:
        """Return the property `name` as an integer, or as the text of an integer expression."""
        value = self._get_setting(name, "0")
        if isinstance(value, str):
            return max(0, self._data.parse_integer(name, value))
        return f"(DT_I4){format_operand(value)}"

    def _get_encoding(self) -> Setting:
        code_page = self._get_setting("CodePage", "1252")
        if self.is_unicode or code_page == "1200":
            self.is_unicode = True
            return "utf-16"
        if not isinstance(code_page, str):
            return create_expression(f"(DT_WSTR,10){format_operand(code_page)}")
        try:
            return types.get_codec_name(self._data.parse_integer("CodePage", code_page) or 1252)
        except ExpressionError:
            raise UnsupportedError(
                "unsupported code page", code_page, self._data.location
            ) from None


def _read_column(node: Node, file_format: str) -> FileColumn:
    node.ignore(*_COLUMN_ATTRIBUTES)
    is_delimited = node.get_choice("ColumnType", {"Delimited": True, "FixedWidth": False}, False)
    width = node.get_integer("ColumnWidth")
    max_width = node.get_integer("MaximumWidth")
    delimiter = _decode_delimiter(node.get("ColumnDelimiter"))
    has_width = width or (file_format != "Delimited" and not delimiter)
    fixed_width = None
    if has_width and not is_delimited:
        fixed_width = width or max_width or None
    return FileColumn(
        node.require("ObjectName"), fixed_width, delimiter, node.get_flag("TextQualified")
    )


def _decode_delimiter(delimiter: str) -> str:
    """Decode `delimiter`. Some releases escape it twice, and an expression yields `{CR}{LF}`."""
    delimiter = unescape(unescape(delimiter))
    for name, character in _NAMED_CHARACTERS.items():
        delimiter = delimiter.replace(name, character)
    return delimiter
