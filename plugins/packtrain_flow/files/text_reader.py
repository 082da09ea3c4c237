"""The base of the readers whose values are text: delimited, fixed-width, JSON Lines and Excel."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial, reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import TaskError
from packtrain.expressions import Family
from packtrain_flow.conversion.array_builders import nullify_unless, nullify_where, quote_value
from packtrain_flow.conversion.arrow_types import to_arrow_type
from packtrain_flow.conversion.dates import DAY_FIRST, MONTH_FIRST
from packtrain_flow.conversion.format_inference import (
    DateOrderInference,
    DecimalMarkInference,
    Evidence,
    FormatInference,
    select_inference,
)
from packtrain_flow.conversion.from_text import ConversionResult, convert_text, truncate_values
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.conversion.ssis_rules import fill_with_zero
from packtrain_flow.files.column_binding import BoundColumn, build_schema
from packtrain_flow.files.decimal_mark import FileDecimalMark
from packtrain_flow.files.parallel import run_in_order
from packtrain_flow.files.reader import Chunk, Reader, build_chunk, split_chunk
from packtrain_flow.files.repeated_headers import find_header_rows
from packtrain_flow.files.settings import ReadFile
from packtrain_flow.files.text_block import TextBlock
from packtrain_flow.files.totals import (
    equals_column_sums,
    is_labelled_total,
    is_unlabelled_candidate,
)
from packtrain_sql.arrow.scalars import to_string_scalar


class TextReader(Reader):
    """Converts the blocks of a subclass's `read_blocks` to chunks of `columns`.

    It drops blank rows, footers and repeated headers, and infers each column's notation.
    """

    default_decimal_mark: str | None = None
    """The decimal mark of a file whose numbers are all ambiguous."""
    may_be_report = True
    """True if the table may have blank rows as spacing, or a row of totals."""
    title_row_count = 0
    """The number of rows above the data, excluding the header."""
    header_fields: Sequence[str | None] = ()
    """The fields of the header by position, with which a repetition of it is found."""

    def __init__(self, path: Path, settings: ReadFile, columns: Sequence[BoundColumn]) -> None:
        self.path = path
        self.settings = settings
        self.columns = columns
        self.schema = build_schema(columns)
        self.trims_text = bool(settings.trim)
        self.expects_header = settings.header

    @abstractmethod
    def read_blocks(self) -> Generator[TextBlock]:
        """Yield the rows below the header. Each call reads the file from its start."""

    def find_null_records(self, block: TextBlock, blank_lines: pa.Array) -> pa.Array:
        """Return those of `blank_lines` in `block` that are rows of NULLs, and not spacing."""
        return blank_lines[:0]

    def exclude_header_values(self, block: TextBlock, lines: pa.Array) -> pa.Array:
        """Return `lines`, whose rows in `block` equal the header, except those marked as data."""
        return lines

    def read_chunks(self, max_rows: int | None = None) -> Generator[Chunk]:
        with closing(self._plan_conversions()) as jobs, closing(run_in_order(jobs)) as chunks:
            for chunk in chunks:
                yield from split_chunk(chunk, max_rows)

    def _plan_conversions(self) -> Generator[Callable[[], Chunk]]:
        """Do the work that depends on earlier rows, and yield the remainder for each block."""
        inferences = {}
        for column in self.columns:
            if inference := select_inference(column.type, column.settings):
                inferences[column.name] = inference
        resolved: dict[str, Evidence] = {}
        self.skipped_row_count = self.title_row_count
        all_blocks = self._count_rows(self.read_blocks())
        with closing(self._filter_data_rows(all_blocks, check_totals=True)) as blocks:
            for block in blocks:
                if not len(block.lines):
                    yield self._create_empty_chunk
                    continue
                self.skipped_row_count -= len(block.lines)
                if ambiguities := self._collect_evidence(block, inferences, resolved):
                    for _ in self._resolve_ambiguities(ambiguities, inferences, resolved):
                        yield self._create_empty_chunk
                for column in self.columns:
                    if column.settings.lenient and column.type.family is Family.DATE:
                        self._warn_of_swapped_dates(block, column)
                yield partial(self._convert_block, block, inferences, resolved.copy())

    def _create_empty_chunk(self) -> Chunk:
        columns = [pa.nulls(0, field.type) for field in self.schema]
        return Chunk(pa.record_batch(columns, schema=self.schema), pa.nulls(0, pa.int64()), None)

    def _count_rows(self, blocks: Generator[TextBlock]) -> Generator[TextBlock]:
        """Add every row to `skipped_row_count`; the caller subtracts the data rows."""
        with closing(blocks):
            for block in blocks:
                self.skipped_row_count += len(block.lines) + block.omitted_line_count
                yield block

    def _drop_spacing_rows(self, block: TextBlock) -> TextBlock:
        if not self.may_be_report or self.settings.blank_rows == "keep":
            return block
        is_dropped = block.get_blank_mask()
        if is_dropped is None:
            return block
        if self.settings.blank_rows is None and not self.settings.skip_footer:
            null_records = self.find_null_records(block, block.lines.filter(is_dropped))
            is_dropped = pc.and_not(is_dropped, pc.is_in(block.lines, null_records))
        return block.drop_rows(is_dropped)

    def _drop_repeated_headers(self, block: TextBlock) -> TextBlock:
        """In a table of one column, such a row may be a value, so by default it is rejected."""
        mode = self.settings.repeated_header
        if mode == "keep" or not self.header_fields:
            return block
        is_reordered_by_line = find_header_rows(block.fields, block.lines, self.header_fields)
        if not is_reordered_by_line:
            return block
        lines = pa.array(is_reordered_by_line, pa.int64())
        if mode is None:
            lines = self.exclude_header_values(block, lines)
        for line in lines.to_pylist():
            if is_reordered_by_line[line]:
                raise TaskError(
                    f"{self.path}, {self.unit} {line}: the header is repeated with its columns in "
                    "another order; split the file there, or set 'repeated_header: keep' if this "
                    "row is data"
                )
        is_header = pc.is_in(block.lines, lines)
        if mode is None and len(block.fields) == 1:
            reason = "the row equals the header; set 'repeated_header' to skip, or to keep"
            return block.reject_rows(is_header, reason)
        return block.drop_rows(is_header)

    def _filter_data_rows(
        self, blocks: Generator[TextBlock], *, check_totals: bool = False
    ) -> Generator[TextBlock]:
        """Yield `blocks` without spacing and footer rows. Possible footer rows are buffered."""
        footer_row_count = self.settings.skip_footer
        buffered: list[TextBlock] = []
        with closing(blocks):
            for block in map(self._drop_spacing_rows, blocks):
                block = self._drop_repeated_headers(block)
                if not len(block.lines):
                    yield block
                    continue
                buffered.append(block)
                while sum(len(later.lines) for later in buffered[1:]) >= (footer_row_count or 1):
                    yield buffered.pop(0)
        remaining_count = sum(len(block.lines) for block in buffered) - (footer_row_count or 0)
        for block in buffered:
            if footer_row_count:
                block = block.take(pa.arange(0, max(0, min(remaining_count, len(block.lines)))))
                remaining_count -= len(block.lines)
            if check_totals and footer_row_count is None and self.may_be_report:
                block = self._reject_totals_row(block)
            yield block

    def _reject_totals_row(self, block: TextBlock) -> TextBlock:
        """Give the last non-blank row of `block` an error if it is a row of totals."""
        non_blank = block.drop_blank_rows()
        if not len(non_blank.lines):
            return block
        line = non_blank.lines[-1]
        last_row = TextBlock([field[-1:] for field in non_blank.fields], non_blank.lines[-1:])
        values = [(field[0].as_py() or "").strip() for field in last_row.get_text_fields()]
        is_total = is_labelled_total(values)
        if not is_total and is_unlabelled_candidate(values):
            with closing(self._read_fields_above(line)) as batches:
                is_total = equals_column_sums(values, batches)
        if not is_total:
            return block
        reason = "this looks like a row of totals; set 'skip_footer' to 1, or to 0 if it is data"
        return block.reject_rows(pc.equal(block.lines, line), reason)

    def _read_fields_above(self, line: pa.Scalar) -> Generator[Sequence[pa.Array]]:
        with closing(self.read_blocks()) as blocks:
            for block in blocks:
                above = block.take(pc.indices_nonzero(pc.less(block.lines, line)))
                yield above.drop_blank_rows().get_text_fields()

    def _get_text(self, block: TextBlock, column: BoundColumn) -> pa.Array:
        """Return the values of `column` after `trim` and `null_values`. Malformed rows are NULL."""
        text = block.get_text(column.position)
        if self.trims_text:
            text = pc.utf8_trim_whitespace(nullify_where(text, pc.utf8_is_space(text)))
        if self.settings.lenient:
            text = nullify_where(text, pc.equal(text, to_string_scalar("")))
        if self.settings.null_values:
            markers = pa.array([value.strip() for value in self.settings.null_values], pa.string())
            text = nullify_where(text, pc.is_in(pc.utf8_trim_whitespace(text), markers))
        if block.row_errors is None:
            return text
        return nullify_unless(text, block.row_errors.is_null())

    def _get_text_without_numbers(self, block: TextBlock, column: BoundColumn) -> pa.Array:
        """As `_get_text`, with NULL for each value that the file stores as a number."""
        is_number = block.number_masks.get(column.position)
        if is_number is None:
            return self._get_text(block, column)
        if is_number.true_count + block.fields[column.position].null_count == len(is_number):
            return pa.nulls(len(is_number), pa.string())
        return nullify_where(self._get_text(block, column), is_number)

    def _is_converted(self, block: TextBlock, column: BoundColumn) -> bool:
        """Return True if the field of `column` is typed, and converting its text restores it."""
        field_type = block.fields[column.position].type
        if field_type == pa.string() or self.settings.null_values:
            return False
        if column.type.family is Family.DATE and column.settings.date_format:
            return False
        return bool(field_type == to_arrow_type(column.type))

    def _collect_evidence(
        self,
        block: TextBlock,
        inferences: Mapping[str, FormatInference],
        resolved: dict[str, Evidence],
    ) -> dict[str, Evidence]:
        """Add the `inferences` that `block` decides to `resolved`, by column name.

        Return an ambiguous value for each column that has one and remains unresolved.
        """
        ambiguities = {}
        for column in self.columns:
            if column.name not in inferences or column.name in resolved:
                continue
            if self._is_converted(block, column):
                continue
            text = self._get_text_without_numbers(block, column)
            for evidence in inferences[column.name].find_evidence(text, block.lines):
                if evidence.candidate:
                    resolved[column.name] = evidence
                    break
                ambiguities[column.name] = evidence
        return {name: evidence for name, evidence in ambiguities.items() if name not in resolved}

    def _resolve_ambiguities(
        self,
        ambiguities: Mapping[str, Evidence],
        inferences: Mapping[str, FormatInference],
        resolved: dict[str, Evidence],
    ) -> Iterator[None]:
        """Scan the file for evidence, or raise. This yields between blocks, for cancellation."""
        pending = {name: inferences[name] for name in ambiguities}
        needs_file_mark = any(isinstance(item, DecimalMarkInference) for item in pending.values())
        file_mark = FileDecimalMark(self.columns, self.default_decimal_mark)
        with closing(self._filter_data_rows(self.read_blocks())) as blocks:
            for block in blocks:
                self._collect_evidence(block, pending, resolved)
                if resolved.keys() >= pending.keys():
                    return
                if needs_file_mark:
                    file_mark.scan_rows(partial(self._get_text_without_numbers, block), block.lines)
                yield
        for name, evidence in ambiguities.items():
            if name in resolved:
                continue
            decisive = None
            if isinstance(pending[name], DecimalMarkInference):
                decisive = file_mark.resolve(evidence)
            if decisive is None:
                raise TaskError(
                    f"{self._format_location(evidence, name)}: {quote_value(evidence.value)} can "
                    f"be read in two ways, and the other values do not resolve it; "
                    f"{pending[name].hint}"
                )
            resolved[name] = decisive

    def _convert_block(
        self,
        block: TextBlock,
        inferences: Mapping[str, FormatInference],
        resolved: Mapping[str, Evidence],
    ) -> Chunk:
        columns = []
        for column in self.columns:
            converted = self._convert_column(
                block, column, inferences.get(column.name), resolved.get(column.name)
            )
            columns.append(self._apply_policy(column, converted))

        def get_raw_text(index: int) -> pa.Array:
            return block.get_text(self.columns[index].position)

        chunk = build_chunk(self.schema, columns, block.lines, get_raw_text, block.row_errors)
        if self.settings.raw_line and block.get_raw_lines and chunk.rejects:
            raw_rows = pa.record_batch(
                {self.settings.raw_line: block.get_raw_lines(chunk.rejects.lines)}
            )
            chunk = chunk._replace(rejects=chunk.rejects._replace(values=raw_rows))
        return chunk

    def _convert_column(
        self,
        block: TextBlock,
        column: BoundColumn,
        inference: FormatInference | None,
        decisive: Evidence | None,
    ) -> ConversionResult:
        """`decisive` is the value that resolved `inference`, if any has."""
        if self._is_converted(block, column):
            return ConversionResult(block.fields[column.position], None)
        text = self._get_text_without_numbers(block, column)
        notation = column.settings
        if inference and decisive:
            notation = notation.model_copy(update={inference.setting: decisive.candidate})
        target = column.type
        if notation.resolve_policy().truncates:
            target = target._replace(length=None)
        converted = convert_text(text, target, notation)
        if inference and decisive and converted.reasons is not None:
            is_failed = converted.reasons.is_valid()
            self._ensure_consistent_format(
                column, inference, decisive, text.filter(is_failed), block.lines.filter(is_failed)
            )
        is_number = block.number_masks.get(column.position)
        if is_number is None:
            return converted
        number_text = nullify_unless(self._get_text(block, column), is_number)
        numbers = convert_text(
            number_text, target, Notation(decimal_mark=".", lenient=notation.lenient)
        )
        reasons = [result.reasons for result in (converted, numbers) if result.reasons is not None]
        values = pc.coalesce(numbers.values, converted.values)
        return ConversionResult(values, reduce(pc.coalesce, reasons) if reasons else None)

    def _ensure_consistent_format(
        self,
        column: BoundColumn,
        inference: FormatInference,
        decisive: Evidence,
        failed_text: pa.Array,
        lines: pa.Array,
    ) -> None:
        """Raise if `failed_text` contradicts `decisive`, since other values may be misread."""
        if decisive.candidate == self.default_decimal_mark:
            return
        for evidence in inference.find_evidence(failed_text, lines):
            if evidence.candidate not in (None, decisive.candidate):
                raise TaskError(
                    f"{self._format_location(evidence, column.name)}: "
                    f"{quote_value(evidence.value)} is not written like "
                    f"{quote_value(decisive.value)} on {self.unit} {decisive.line}; "
                    f"{inference.hint}"
                )

    def _apply_policy(self, column: BoundColumn, converted: ConversionResult) -> ConversionResult:
        """Apply `on_truncation: cut`, `zero_for_empty` and `on_error: ignore` to `converted`."""
        policy = column.settings.resolve_policy()
        if policy.truncates:
            converted = truncate_values(converted, column.type.length)
        values, reasons = converted
        if self.settings.zero_for_empty and values.null_count:
            values = fill_with_zero(values, reasons, column.type)
        if policy.get_conversion_disposition(column.type) == "ignore":
            return ConversionResult(values, None)
        return ConversionResult(values, reasons)

    def _warn_of_swapped_dates(self, block: TextBlock, column: BoundColumn) -> None:
        if column.name in self.warnings or self._is_converted(block, column):
            return
        text = self._get_text_without_numbers(block, column)
        is_day_first = (column.settings.date_format or "").startswith("%d")
        expected_order = DAY_FIRST if is_day_first else MONTH_FIRST
        for evidence in DateOrderInference().find_evidence(text, block.lines):
            if evidence.candidate not in (None, expected_order):
                message = (
                    f"{self._format_location(evidence, column.name)}: "
                    f"{quote_value(evidence.value)} is no {expected_order} date, so it is read as "
                    f"{evidence.candidate}; ambiguous dates are read as {expected_order}"
                )
                self.warnings = {**self.warnings, column.name: message}

    def _format_location(self, evidence: Evidence, column_name: str) -> str:
        return f"{self.path}, {self.unit} {evidence.line}, column '{column_name}'"
