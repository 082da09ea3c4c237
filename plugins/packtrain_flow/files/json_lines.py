"""Reading JSON Lines: with Arrow where that preserves every value, and otherwise in Python."""

import json
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from packtrain.errors import TaskError, format_unknown_name
from packtrain.expressions import Family
from packtrain_flow.conversion.array_builders import combine_chunks, contains_pattern, quote_value
from packtrain_flow.conversion.to_text import JsonNumber, format_json
from packtrain_flow.files.column_binding import bind_by_name, get_header_names, normalize_name
from packtrain_flow.files.parallel import run_in_order
from packtrain_flow.files.settings import ReadFile
from packtrain_flow.files.text_block import TextBlock
from packtrain_flow.files.text_file import TextFile
from packtrain_flow.files.text_reader import TextReader
from packtrain_sql.arrow.logical_types import LogicalType, tag_logical_type

SAMPLE_LINES = 1000
_UNSAFE_FOR_ARROW = r"\\u0000|\}[ \t]*\{|[:\s]-0[\s,}]|(?:^|[\r\n])[^{\r\n]"
"""A NUL escape, two objects on one line, a negative zero, or a line that starts with no brace."""
_INEXACT_AS_FLOAT = r":\s*-?(?:[0-9.]{16}|[0-9.]+[eE])"


class JsonLinesReader(TextReader):
    """The columns are the declared ones and the keys of the first `SAMPLE_LINES` lines."""

    default_decimal_mark = "."
    may_be_report = False

    def __init__(self, path: Path, settings: ReadFile) -> None:
        self._file = TextFile(path, settings.encoding)
        self._skip_lines = settings.skip_rows or 0
        self._python_lock = threading.Lock()
        """Serializes parsing in Python, where more threads would only use more memory."""
        self._decode = json.JSONDecoder(
            object_pairs_hook=_build_object,
            parse_int=JsonNumber,
            parse_float=JsonNumber,
            parse_constant=JsonNumber,
        ).decode
        with closing(self._file.read_segments(self._skip_lines)) as segments:
            lines = (line for segment in segments for line in segment.splitlines() if line.strip())
            first_lines = list(islice(lines, 1))
            sample = chain(first_lines, islice(lines, SAMPLE_LINES - 1))
            self._sample_values = self._collect_sample_values(path, sample)
            is_fully_sampled = next(lines, None) is None
        sampled_keys: dict[str, str] = {}
        for key in self._sample_values:
            sampled_keys.setdefault(normalize_name(key), key)
        self._unsampled_keys = {
            normalize_name(key): key
            for key in get_header_names(settings).values()
            if normalize_name(key) not in sampled_keys
        }
        """The declared keys that are not in the sample, by normalized name."""
        self._keys = [*sampled_keys.values(), *self._unsampled_keys.values()]
        super().__init__(path, settings, bind_by_name(path, self._keys, settings))
        self.is_empty = not first_lines
        self.expects_header = False
        self.title_row_count = self._skip_lines
        self._positions = {normalize_name(key): position for position, key in enumerate(self._keys)}
        self._number_positions = {
            column.position for column in self.columns if column.type.family is Family.NUMBER
        }
        self._integer_positions = {
            column.position for column in self.columns if column.type.is_integer
        }
        self._json_positions = self._tag_nested_columns()
        if is_fully_sampled:
            self._ensure_no_missing_keys(set(self._unsampled_keys))

    def read_blocks(self) -> Generator[TextBlock]:
        missing_keys = set(self._unsampled_keys)
        with closing(self._plan_parsing(missing_keys)) as jobs:
            yield from run_in_order(jobs)
        self._ensure_no_missing_keys(missing_keys)

    def _plan_parsing(self, missing_keys: set[str]) -> Generator[Callable[[], TextBlock]]:
        """Yield a job for each segment, which removes the keys that it has from `missing_keys`."""
        line = self._skip_lines + 1
        with closing(self._file.read_segments(self._skip_lines, len(self._keys))) as segments:
            for segment in segments:
                line_count = self._file.count_lines(segment)
                yield partial(self._parse_segment, segment, line, line_count, missing_keys)
                line += line_count

    def _parse_segment(
        self, segment: bytes, first_line: int, line_count: int, missing_keys: set[str]
    ) -> TextBlock:
        block = self._parse_with_arrow(segment, first_line, line_count)
        if block is None:
            with self._python_lock:
                block = self._parse_in_python(segment, first_line, missing_keys)
        return block._replace(omitted_line_count=line_count - len(block.lines))

    def _tag_nested_columns(self) -> set[int]:
        """Tag each undeclared column with a nested value as JSON, and return their positions."""
        nested_keys = {
            normalize_name(key) for key, value in self._sample_values.items() if _is_nested(value)
        }
        positions = set()
        for index, column in enumerate(self.columns):
            is_nested = normalize_name(self._keys[column.position]) in nested_keys
            if is_nested and column.name not in self.settings.columns:
                field = tag_logical_type(self.schema.field(index), LogicalType.JSON)
                self.schema = self.schema.set(index, field)
                positions.add(column.position)
        return positions

    def _collect_sample_values(self, path: Path, lines: Iterator[bytes]) -> dict[str, Any]:
        """Return a value of each key in `lines`, preferring nested, fractional, then non-null."""
        values: dict[str, Any] = {}
        first_line = None
        for line in lines:
            first_line = first_line or line.strip().decode()
            record, _ = self._parse_line(line)
            for key, value in record.items():
                previous = values.get(key)
                if _is_nested(previous):
                    continue
                if previous is None or _is_fraction(value) or _is_nested(value):
                    values[key] = value
        if first_line and (first_line.startswith("[") or not values):
            raise TaskError(
                f"{path}: expected one JSON object on each line, not {quote_value(first_line)}"
            )
        return values

    def _ensure_no_missing_keys(self, missing_keys: set[str]) -> None:
        if missing_keys and self._sample_values and self.settings.short_rows == "error":
            reason = format_unknown_name(
                "key", self._unsampled_keys[min(missing_keys)], self._sample_values
            )
            raise TaskError(f"{self.path}: {reason} (if it may be absent, set 'short_rows: pad')")

    def _parse_line(self, line: bytes) -> tuple[dict[str, Any], str | None]:
        """Return the object on `line` and None, or an empty object and the error message."""
        try:
            record = self._decode(line.decode())
            if b"\\u" in line:
                serialized = format_json(record)
                if "\\u0000" in serialized.replace("\\\\", ""):
                    return {}, "text cannot contain a NUL character"
                serialized.encode()  # raises for an unpaired surrogate
        except json.JSONDecodeError as error:
            return {}, f"this is not JSON: {error.msg.lower()}, at character {error.colno}"
        except UnicodeError:
            return {}, "a \\u escape is an unpaired surrogate"
        except RecursionError:
            return {}, "the JSON is nested too deeply"
        except ValueError as error:
            return {}, str(error)
        if type(record) is not dict:
            return {}, "expected a JSON object"
        return record, None

    def _parse_with_arrow(
        self, segment: bytes, first_line: int, line_count: int
    ) -> TextBlock | None:
        """Return None if Arrow fails on `segment`, or might change any of its values."""
        key_types = [self._infer_arrow_type(position) for position in range(len(self._keys))]
        if not key_types or None in key_types or self._unsampled_keys or self._json_positions:
            return None
        unsafe_pattern = _UNSAFE_FOR_ARROW
        exact_positions = {column.position for column in self.columns if not column.type.is_float}
        if any(key_types[position] == pa.float64() for position in exact_positions):
            unsafe_pattern += f"|{_INEXACT_AS_FLOAT}"
        if contains_pattern(segment, unsafe_pattern):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(segment),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(segment) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=pa.schema(zip(self._keys, key_types, strict=True)),
                    newlines_in_values=False,
                    unexpected_field_behavior="error",
                ),
            )
            table.validate(full=True)
        except pa.ArrowInvalid:
            return None
        if len(table) != line_count:
            return None
        columns = [combine_chunks(column) for column in table.columns]
        number_masks = {
            position: columns[position].is_valid()
            for position in self._number_positions
            if key_types[position] != pa.string()
        }
        fields = list(map(_format_non_finite, columns))
        return TextBlock(fields, pa.arange(first_line, first_line + line_count), None, number_masks)

    def _infer_arrow_type(self, position: int) -> pa.DataType | None:
        """Return the type as which Arrow can parse the key at `position` losslessly, if any."""
        value = self._sample_values.get(self._keys[position])
        if _is_fraction(value):
            if position in self._number_positions and position not in self._integer_positions:
                return pa.float64()
            return None
        arrow_types = {JsonNumber: pa.int64(), bool: pa.bool_(), list: None, dict: None}
        return arrow_types.get(type(value), pa.string())

    def _parse_in_python(
        self, segment: bytes, first_line: int, missing_keys: set[str]
    ) -> TextBlock:
        """Parse `segment` line by line, and remove the keys that it has from `missing_keys`."""
        rows = []
        lines = []
        errors = []
        key_orders: dict[tuple[str, ...], tuple[list[str | None], str | None]] = {}
        for line, raw_line in enumerate(segment.splitlines(), first_line):
            if not raw_line.strip():
                continue
            record, parse_error = self._parse_line(raw_line)
            keys = tuple(record)
            if keys not in key_orders:
                key_orders[keys] = self._order_keys(keys)
                missing_keys.difference_update(map(normalize_name, keys))
            ordered_keys, key_error = key_orders[keys]
            row = [*map(record.get, ordered_keys)]  # type: ignore[arg-type]
            if parse_error:
                row[:1] = [raw_line.decode()]
            rows.append(row)
            lines.append(line)
            errors.append(parse_error or key_error)
        columns = [*zip(*rows, strict=True)] if rows else [()] * len(self._keys)
        number_masks = {
            position: pa.array(
                [type(value) is JsonNumber for value in columns[position]], pa.bool_()
            )
            for position in self._number_positions
        }
        for position in self._json_positions:
            columns[position] = tuple(
                map(self._format_json_value, columns[position], errors, strict=True)
            )
        fields = [_build_text_array(column) for column in columns[: len(self._keys)]]
        row_errors = pa.array(errors, pa.string()) if any(errors) else None
        return TextBlock(fields, pa.array(lines, pa.int64()), row_errors, number_masks)

    def _format_json_value(self, value: Any, row_error: str | None) -> Any:
        """Serialize `value` for a JSON column, in which a string has its quotes."""
        if value is None or row_error:
            return value
        if type(value) is str and value.strip() in self.settings.null_values:
            return None
        return format_json(value)

    def _order_keys(self, keys: tuple[str, ...]) -> tuple[list[str | None], str | None]:
        """Return each column's key in `keys`, and the error for an unknown or duplicate key."""
        ordered_keys: list[str | None] = [None] * len(self._keys)
        error = None
        for key in keys:
            position = self._positions.get(normalize_name(key))
            if position is None:
                if self.settings.long_rows != "cut":
                    error = (
                        f"the key {quote_value(key)} is not in the first {SAMPLE_LINES:,} lines; "
                        "add it to 'columns', or set 'long_rows: cut'"
                    )
            elif (duplicate := ordered_keys[position]) is not None:
                error = (
                    f"the keys {quote_value(duplicate)} and {quote_value(key)} name the same column"
                )
            else:
                ordered_keys[position] = key
        return ordered_keys, error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("an object has the same key twice")
    return record


def _format_non_finite(values: pa.Array) -> pa.Array:
    """Return `values`, as text if any is NaN or infinite, which the conversion then rejects."""
    if values.type == pa.float64() and pc.is_finite(values).false_count:
        return values.cast(pa.string())
    return values


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict)


def _is_fraction(value: Any) -> bool:
    return type(value) is JsonNumber and not value.lstrip("-").isdigit()


def _build_text_array(values: tuple[Any, ...]) -> pa.Array:
    """Booleans and nested `values` become JSON text."""
    try:
        return pa.array(values, pa.string())
    except pa.ArrowTypeError:
        texts = [
            value if value is None or isinstance(value, str) else format_json(value)
            for value in values
        ]
        return pa.array(texts, pa.string())
