"""The settings of the `read` and `write` steps that describe a file."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from packtrain.expressions import types
from packtrain.model import Text, Type
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.files.handling import DispositionOverrides
from packtrain_flow.files.sheet_ranges import parse_range

type Format = Literal["csv", "fixed", "excel", "parquet", "jsonl"]
type Width = Annotated[int, Field(ge=1, le=1 << 20)]

_NO_BYTE_WIDTH_ENCODINGS = ("utf-16", "utf-32", "utf-7", "iso2022", "hz")
"""The name prefixes of encodings that are stateful, or in which a space has several bytes."""
_STRING_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def _resolve_encoding(name: str) -> str:
    """Return the canonical codec name for `name`, which may be the number of a code page."""
    if name.isdigit():
        return types.get_codec_name(int(name))
    try:
        "a".encode(name)  # unlike `codecs.lookup`, rejects non-text codecs such as base64
    except LookupError:
        raise ValueError(f"unknown encoding '{name}'; write it like cp1252 or utf-16") from None
    return codecs.lookup(name).name


def _parse_delimiter(delimiter: str) -> str:
    if not delimiter or "\n" in delimiter or "\r" in delimiter:
        raise ValueError("expected one or more characters, other than a line break")
    if delimiter in ("tab", r"\t"):
        return "\t"
    return delimiter


def _validate_quote(quote: str) -> str:
    if len(quote) > 1 or not quote.isascii() or quote.isspace():
        raise ValueError("expected one ASCII character, or '' for no quoting")
    return quote


def _validate_escape(escape: str) -> str:
    if len(escape) != 1 or not escape.isascii() or escape.isspace() or escape.isalnum():
        raise ValueError("expected one ASCII punctuation character, such as a backslash")
    return escape


class Column(Notation, DispositionOverrides):
    """A declared column: `int`, or `{type: date, header: Order Date, date_format: ...}`."""

    short_form = "type"

    type: Type = types.STRING
    header: Text | None = None
    width: Width | None = None

    @model_validator(mode="after")
    def _validate_type(self) -> Self:
        if self.type == types.OBJECT:
            raise ValueError("a column cannot have the type object")
        return self


class _FileSettings(Notation):
    file: Text | None = None
    format: Format | None = None
    encoding: Annotated[str, AfterValidator(_resolve_encoding)] = "utf-8"
    delimiter: Annotated[str, AfterValidator(_parse_delimiter)] | None = None
    quote: Annotated[str, AfterValidator(_validate_quote)] = '"'
    escape: Annotated[str, AfterValidator(_validate_escape)] | None = None
    """The character that makes a following quote, delimiter or line break part of a value."""
    width_unit: Literal["characters", "bytes"] | None = None
    """By default widths count characters, and a line that appears to count bytes is rejected."""
    header: bool = True
    sheet: Text | None = None
    range: Text | None = None

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.quote and self.quote in (self.delimiter or ""):
            raise ValueError("'delimiter' cannot contain the 'quote' character")
        if self.escape and self.escape in (self.delimiter or ""):
            raise ValueError("'delimiter' cannot contain the 'escape' character")
        if self.escape == self.quote:
            raise ValueError(
                "'escape' equals 'quote'; omit it, since doubled quotes are the default"
            )
        if self.width_unit == "bytes" and self.encoding.startswith(_NO_BYTE_WIDTH_ENCODINGS):
            raise ValueError(f"'width_unit: bytes' does not support the encoding {self.encoding}")
        if self.sheet and self.range and parse_range(self.range).sheet:
            raise ValueError("'range' names a sheet, so omit 'sheet'")
        return self


class ReadFile(_FileSettings):
    """The file settings of the `read` step."""

    columns: dict[str, Column] = Field(default_factory=dict)
    by_position: bool = False
    line_end: str | None = None
    skip_rows: int | None = Field(None, ge=0)
    skip_footer: int | None = Field(None, ge=0, le=10_000)
    short_rows: Literal["error", "pad"] = "error"
    long_rows: Literal["error", "cut", "merge"] = "error"
    blank_rows: Literal["skip", "keep"] | None = None
    """By default a blank row is skipped, unless the format shows that it is a row of NULLs."""
    repeated_header: Literal["skip", "keep"] | None = None
    """By default a row that repeats the header is skipped, or rejected if it has one column."""
    null_values: Annotated[tuple[Text, ...], _STRING_AS_LIST] = ()
    trim: bool | None = None
    zero_for_empty: bool = False
    raw_line: str | None = None
    allow_empty: bool | None = None
    """Accept an empty file as zero rows. By default, only if the file needs no header."""
    live: bool = False
    """Read the file even if it is open for writing, or changes during the read."""


class WriteFile(_FileSettings):
    """The file settings of the `write` step, except `columns` and `mode`, which tables share."""

    line_end: str | None = None
    preamble: Text = ""
    quote_all: bool = False
    quote_columns: Annotated[tuple[str, ...], _STRING_AS_LIST] | None = None
    double_quotes: bool = True
    null_value: Text = ""
    escape_formulas: bool | None = None
    """By default only in `utf-8-sig`, the encoding for spreadsheets, and not under `lenient`."""
    widths: dict[str, Width] = Field(default_factory=dict)
