"""Writing delimited text."""

import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import (
    contains_pattern,
    get_data_bytes,
    join_text,
    match_full,
)
from packtrain_flow.conversion.to_text import is_text_type, normalize_array
from packtrain_flow.files.column_binding import normalize_name
from packtrain_flow.files.delimited.dialect_detection import (
    DELIMITERS,
    detect_dialect,
    get_default_delimiter,
)
from packtrain_flow.files.delimited.escapes import EscapeCodec
from packtrain_flow.files.delimited.merged_rows import find_merged_rows, mask_merge_candidates
from packtrain_flow.files.repeated_headers import find_header_rows
from packtrain_flow.files.settings import Column, ReadFile, WriteFile
from packtrain_flow.files.text_file import ANY_LINE_END
from packtrain_flow.files.text_writers import FormattedRows, TextWriter
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar

_FORMULA = r"(?s)^(?:[=@\t\r\n]|[+-].*[^0-9., ])"
_PLAIN_NAME = r"[\pL\d_][\pL\d_ .-]*"
_SIGNED_EXPONENT_NUMBER = r"[+-][0-9.,]+[eE][+-]?[0-9]+"


class DelimitedWriter(TextWriter):
    """Writes NULL as an empty field, and the empty string as a pair of quotes.

    Where `DelimitedReader` would otherwise drop or reject rows, optional quotes mark them as data.
    These do not change the values for any other parser.
    """

    def __init__(self, target: Path, schema: pa.Schema, settings: WriteFile, append: bool) -> None:
        self._delimiter = settings.delimiter or get_default_delimiter(target)
        self._trailing_delimiter_count = 0
        self._quoted_columns: set[str] | None = None
        """The only columns to quote, regardless of their values. None quotes values as needed."""
        if settings.lenient or settings.quote_columns is not None:
            self._quoted_columns = set(map(normalize_name, settings.quote_columns or ()))
        self._escapes_formulas = settings.escape_formulas
        if settings.escape_formulas is None:
            self._escapes_formulas = settings.encoding == "utf-8-sig" and not settings.lenient
        self._marks_rows = bool(settings.quote) and self._quoted_columns is None
        self._last_row: tuple[list[pa.Array], str] | None = None
        """The fields and the line of the last written row that has a value."""
        self._trailing_null_row_count = 0
        self._has_null_row_below_preamble = False
        super().__init__(target, schema, settings, append)

    def validate_settings(self) -> None:
        self._ensure_columns_exist("quote_columns", self.settings.quote_columns or ())

    def adopt_layout(self, first_line: str) -> None:
        settings = self.settings
        options = settings.model_dump(
            include={"encoding", "quote", "escape", "header", "delimiter", "line_end"}
        )
        if settings.preamble:
            options["skip_rows"] = len(re.findall(ANY_LINE_END, settings.preamble))
        written_names = self._escape_formulas(pa.array(self.column_names, pa.string())).to_pylist()
        read_settings = ReadFile(columns=dict.fromkeys(written_names, Column()), **options)
        dialect = detect_dialect(self.target, read_settings)
        if not dialect.rows:
            return
        first_row = dialect.rows[dialect.header_index]
        field_count = len(first_row.fields)
        column_count = len(self.column_names)
        if field_count > 1:
            self._delimiter = dialect.splitter.delimiter
        elif column_count > 1:
            for delimiter in DELIMITERS:
                if delimiter in first_line:
                    raise self._build_append_error(
                        f"its 'delimiter' is {delimiter!r}, not {self._delimiter!r}"
                    )
        if not settings.header:
            if field_count != column_count:
                raise self._build_append_error(f"it has {field_count} columns, not {column_count}")
            return
        header_names = [(name or "").strip() for name in first_row.fields[: first_row.width]]
        # The file's header may have been written with or without `escape_formulas`.
        names = self.column_names
        if not set(written_names).issubset(header_names):
            written_names = names
        schema_names = dict(zip(map(normalize_name, written_names), names, strict=True))
        if sorted(map(normalize_name, header_names)) != sorted(schema_names):
            raise self._build_append_error(
                f"its columns are {', '.join(header_names)}, not {', '.join(self.column_names)}"
            )
        self.column_names = [schema_names[normalize_name(name)] for name in header_names]
        self._trailing_delimiter_count = field_count - first_row.width

    def format_header(self) -> str:
        names = pa.array(self.column_names, pa.string())
        if self._quoted_columns is None:
            # Quoting every candidate delimiter keeps dialect detection unambiguous.
            fields = self._escape(
                "the header", names, is_text=True, also_quote=DELIMITERS
            ).to_pylist()
        else:
            fields = [
                str(self._escape(name, names[index:], is_text=True)[0])
                for index, name in enumerate(self.column_names)
            ]
        return self._delimiter.join(fields) + self.line_end

    def format_rows(self, batch: pa.RecordBatch) -> FormattedRows:
        columns = self._format_columns(batch)
        fields = []
        for name, text in columns.items():
            is_text = is_text_type(normalize_array(batch[name][:0]).type)
            also_quote = DELIMITERS if self._may_resemble_table(text) else ""
            fields.append(self._escape(name, text, is_text=is_text, also_quote=also_quote))
        if not self._marks_rows:
            return FormattedRows(self._join_fields(fields))
        if self.settings.header:
            fields[0] = self._mark_header_values(list(columns.values()), fields[0])
        lines = self._mark_multiline_rows(fields, self._join_fields(fields))
        return FormattedRows(lines, fields)

    def on_rows_written(self, formatted: FormattedRows) -> None:
        if not self._marks_rows or self.settings.null_value:
            return
        lines, fields = formatted
        if self.settings.preamble and pc.coalesce(*fields).null_count:
            self._has_null_row_below_preamble = True
        index = len(lines) - 1
        if not any(field[index].is_valid for field in fields):
            indices = pc.indices_nonzero(pc.coalesce(*fields).is_valid())
            if not len(indices):
                self._trailing_null_row_count += len(lines)
                return
            index = indices[-1].as_py()
        self._last_row = [field.slice(index, 1) for field in fields], lines[index].as_py()
        self._trailing_null_row_count = len(lines) - index - 1

    def finish(self) -> None:
        """Quote the last row with a value, if rows of NULLs would otherwise be read as spacing."""
        needs_marker = self._trailing_null_row_count or self._has_null_row_below_preamble
        if self._file and self._last_row and needs_marker:
            fields, line = self._last_row
            null_line = self._join_fields([pa.nulls(1, pa.string())] * len(fields))[0].as_py()
            quoted_line = self._join_fields([*map(self._force_quotes, fields)])[0].as_py()
            null_lines = self._encode(self.line_end + null_line) * self._trailing_null_row_count
            following_bytes = null_lines + self._encode(self.line_end)
            self._file.seek(-len(self._encode(line)) - len(following_bytes), os.SEEK_END)
            self._file.write(self._encode(quoted_line) + following_bytes)
        super().finish()

    def _join_fields(self, fields: list[pa.Array]) -> pa.Array:
        null_text = to_string_scalar(self.settings.null_value)
        texts = [field.fill_null(null_text) for field in fields]
        return join_text(*texts, *[""] * self._trailing_delimiter_count, separator=self._delimiter)

    def _may_resemble_table(self, text: pa.Array) -> bool:
        """Return True if a candidate delimiter in `text`, the only column, might be inferred.

        Below a header, that takes a blank line or a number, which make the header seem a title.
        """
        if len(self.column_names) > 1:
            return False
        if not self.settings.header or text.null_count:
            return True
        return contains_pattern(get_data_bytes(text), "[0-9]")

    def _mark_header_values(self, columns: list[pa.Array], first_field: pa.Array) -> pa.Array:
        """Invert the quoting of `first_field` in the rows of `columns` that equal the header."""
        indices = pa.arange(0, len(first_field))
        header_indices = find_header_rows(columns, indices, self.column_names)
        if not header_indices:
            return first_field
        is_header = pc.is_in(indices, pa.array(header_indices, pa.int64()))
        if not self.settings.quote_all:
            return pc.if_else(is_header, self._force_quotes(first_field), first_field)
        needs_no_quotes = pc.and_not(
            match_full(columns[0], _PLAIN_NAME), pc.match_substring(columns[0], self._delimiter)
        )
        return pc.if_else(pc.and_kleene(is_header, needs_no_quotes), columns[0], first_field)

    def _mark_multiline_rows(self, fields: list[pa.Array], lines: pa.Array) -> pa.Array:
        """Quote all `fields` of the `lines` that resemble rows merged by two unrelated quotes."""
        if b"\n" not in get_data_bytes(lines):
            return lines
        is_candidate = mask_merge_candidates(lines, self._delimiter, len(fields))
        if not is_candidate.true_count:
            return lines
        is_merged = find_merged_rows(
            lines.filter(is_candidate), self._delimiter, self.settings.quote, len(fields)
        )
        is_merged = pc.replace_with_mask(is_candidate, is_candidate, is_merged)
        return pc.if_else(is_merged, self._join_fields([*map(self._force_quotes, fields)]), lines)

    def _force_quotes(self, field: pa.Array) -> pa.Array:
        """Quote the values of `field`, a result of `_escape`, that are not quoted yet."""
        quote = self.settings.quote
        return pc.if_else(pc.starts_with(field, quote), field, join_text(quote, field, quote))

    def _escape(
        self, name: str, text: pa.Array, *, is_text: bool, also_quote: str = ""
    ) -> pa.Array:
        """Escape formulas and add quotes in column `name`. `also_quote` has further characters."""
        settings = self.settings
        if is_text:
            text = self._escape_formulas(text)
        if self._quoted_columns is not None:
            if normalize_name(name) in self._quoted_columns:
                return self._quote_all(text.fill_null(to_string_scalar(settings.null_value)))
            return text
        if settings.escape and not settings.quote:
            codec = EscapeCodec(settings.escape, self._delimiter, settings.quote)
            return codec.encode_unquoted(text, self.line_end)
        if not settings.quote:
            self._ensure_no_quotes_needed(name, text)
            return text
        if settings.quote_all:
            return self._quote_all(text)
        data = get_data_bytes(text)
        escape = settings.escape or ""
        special_characters = set(
            f"{settings.quote}{escape}{self._delimiter}{self.line_end}{also_quote}\r\n"
        )
        character_class = "".join(
            f"\\x{{{ord(character):x}}}"
            for character in special_characters
            if character.encode() in data
        )
        needs_quotes = pc.equal(pc.binary_length(text), to_int_scalar(0))
        if character_class:
            needs_quotes = pc.or_(
                needs_quotes, pc.match_substring_regex(text, f"[{character_class}]")
            )
        if settings.null_value:
            needs_quotes = pc.or_(
                needs_quotes, pc.equal(text, to_string_scalar(settings.null_value))
            )
        if not needs_quotes.true_count:
            return text
        return pc.if_else(needs_quotes, self._quote_all(text), text)

    def _escape_formulas(self, text: pa.Array) -> pa.Array:
        if not self._escapes_formulas:
            return text
        is_formula = pc.match_substring_regex(text, _FORMULA)
        if not is_formula.true_count:
            return text
        is_formula = pc.and_not(is_formula, match_full(text, _SIGNED_EXPONENT_NUMBER))
        return pc.if_else(is_formula, join_text("'", text), text)

    def _ensure_no_quotes_needed(self, name: str, text: pa.Array) -> None:
        for separator in dict.fromkeys([self._delimiter, "\n", "\r", self.line_end or "\n"]):
            reason = f"contains {separator!r}, and 'quote' is empty"
            self._reject_values(name, text, pc.match_substring(text, separator), reason)
        if delimiter_prefix := self._delimiter[:-1]:  # as in `x|` before the delimiter `||`
            overlaps = pc.match_substring(join_text(text, delimiter_prefix), self._delimiter)
            reason = f"ends with a part of the delimiter {self._delimiter!r}, and 'quote' is empty"
            self._reject_values(name, text, overlaps, reason)

    def _quote_all(self, text: pa.Array) -> pa.Array:
        quote = self.settings.quote
        if escape := self.settings.escape:
            text = EscapeCodec(escape, self._delimiter, quote).encode_quoted(text)
        elif quote and self.settings.double_quotes and quote.encode() in get_data_bytes(text):
            text = pc.replace_substring(text, quote, quote * 2)
        return join_text(quote, text, quote)
