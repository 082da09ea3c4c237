"""The `changes` step."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from packtrain.expressions import types
from packtrain_flow.conversion.array_builders import FALSE, join_text
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.data.columns import (
    NameMapping,
    NonEmptyNameMapping,
    find_common_type,
    find_field,
)
from packtrain_flow.data.keys import are_equal, format_keys
from packtrain_flow.data.type_conversion import ColumnConversion, convert_columns_or_raise
from packtrain_flow.database.sessions import TableLock
from packtrain_flow.execution.step_context import ERRORS, MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType, get_raw_setting
from packtrain_flow.files import to_data_type
from packtrain_flow.steps.lookup.key_index import FirstRowIndex
from packtrain_flow.steps.lookup.reference_table import ReferenceSettings, ReferenceTable
from packtrain_flow.steps.setting_checks import get_location_key
from packtrain_sql.arrow.logical_types import is_placeholder

_CHANGE_TYPES = ("fixed", "type1", "type2")
_OUTPUTS = ("new", "inferred", *_CHANGE_TYPES)
_REJECTION_PREFIXES = frozendict(
    new="there is no row for ", fixed="a fixed column has changed for "
)
# The name under which the `inferred` column is stored. It cannot collide with a compared column.
_INFERRED_FLAG = ""


class Changes(StepType, ReferenceSettings):
    """Routes each row by how it differs from the stored row with its key, and writes nothing."""

    dispositions = ("fail", "redirect")

    keys: NonEmptyNameMapping
    fixed: NameMapping = Field(default_factory=dict)
    type1: NameMapping = Field(default_factory=dict)
    type2: NameMapping = Field(default_factory=dict)
    inferred: str | None = None
    type1_with_type2: bool = False
    refuse: tuple[Literal["new", "fixed"], ...] = ()

    @model_validator(mode="after")
    def _validate_reference(self) -> Self:
        get_location_key(self, "table", "query")
        return self

    @classmethod
    def get_outputs(cls, raw_settings: Any) -> Mapping[str, bool]:
        rejected_outputs = get_raw_setting(raw_settings, "refuse")
        if not isinstance(rejected_outputs, list | tuple):
            rejected_outputs = ()
        outputs = {MAIN: False}
        for name in _OUTPUTS:
            is_used = name == "new" or bool(get_raw_setting(raw_settings, name))
            outputs[name] = is_used and name not in rejected_outputs
        return outputs

    async def plan(self, context: StepContext) -> StepPlan:
        column_names = [*self.keys, *self.fixed, *self.type1, *self.type2, *self.types]
        if self.inferred:
            column_names.append(self.inferred)
        database = await context.get_database(self.connection or "")
        query = await database.prepare_query(self, column_names)
        detector = _ChangeDetector(self, context, ReferenceTable(self, query.schema))

        async def run() -> None:
            await context.run_in_thread(detector.load, await query.fetch_all(context.run_in_thread))
            await context.process_input(detector.route)

        lock = None
        if self.table and database.is_written:
            lock = TableLock(database.session, self.table)
        outputs = context.get_passthrough_outputs() | dict.fromkeys(_OUTPUTS, context.input_schema)
        return StepPlan(outputs, run, query=query, lock=lock)


class _ChangeDetector:
    """Compares input rows with the rows of `reference`."""

    _row_index: FirstRowIndex

    def __init__(self, settings: Changes, context: StepContext, reference: ReferenceTable) -> None:
        self._settings = settings
        self._context = context
        self._reference = reference
        self._input_conversions: dict[str, list[ColumnConversion]] = {
            change_type: [] for change_type in _CHANGE_TYPES
        }
        self._stored_conversions: list[ColumnConversion] = []
        self._stored_columns: dict[str, pa.Array] = {}
        for stored_name, input_name in settings.keys.items():
            with context.collect_errors():
                input_field = find_field(context.input_schema, input_name)
                reference.add_key(input_field, find_field(reference.schema, stored_name))
        for change_type in _CHANGE_TYPES:
            for stored_name, input_name in getattr(settings, change_type).items():
                with context.collect_errors():
                    self._add_comparison(change_type, input_name, stored_name)
        if settings.inferred:
            flag_name = find_field(reference.schema, settings.inferred).name
            self._stored_conversions.append(ColumnConversion(flag_name, _INFERRED_FLAG, types.BOOL))

    def _add_comparison(self, change_type: str, input_name: str, stored_name: str) -> None:
        input_field = find_field(self._context.input_schema, input_name)
        stored_field = find_field(self._reference.schema, stored_name)
        if is_placeholder(stored_field):
            data_type = to_data_type(input_field.type)
        else:
            data_type = to_data_type(find_common_type([input_field, stored_field]))
        conversion = ColumnConversion(stored_field.name, stored_field.name, data_type)
        self._stored_conversions.append(conversion)
        input_conversion = conversion._replace(source_name=input_field.name)
        self._input_conversions[change_type].append(input_conversion)

    def load(self, stored_rows: pa.RecordBatch) -> None:
        """Index `stored_rows`. This blocks."""
        typed_rows = self._reference.load(stored_rows)
        self._stored_columns = convert_columns_or_raise(typed_rows, self._stored_conversions)
        self._row_index = FirstRowIndex(self._reference.key_index.codes)

    def route(self, batch: Batch) -> OutputBatches:
        """Send each row to the first output that applies, or to the main output if unchanged."""
        masks = self._classify_rows(batch)
        errors = self._find_errors(batch, masks)
        outputs = {}
        is_unrouted = pc.invert(pa.repeat(FALSE, len(batch)))
        if errors:
            outputs[ERRORS] = self._context.reject_rows(batch, errors)
            is_unrouted = errors.reasons.is_null()
        for output, mask in masks.items():
            outputs[output] = batch.filter(pc.and_(is_unrouted, mask))
            if output == "type2" and self._settings.type1_with_type2:
                mask = pc.and_not(mask, masks["type1"])  # these rows go to both outputs
            is_unrouted = pc.and_not(is_unrouted, mask)
        outputs[MAIN] = batch.filter(is_unrouted)
        return outputs

    def _classify_rows(self, batch: Batch) -> dict[str, pa.Array]:
        """Return a mask of the rows that each output applies to, in order of precedence."""
        stored_indices = self._row_index.find(self._reference.find_codes(batch.rows))
        all_false = pa.repeat(FALSE, len(batch))
        masks = {"new": stored_indices.is_null(), "inferred": all_false}
        if self._settings.inferred:
            flags = self._stored_columns[_INFERRED_FLAG].take(stored_indices)
            masks["inferred"] = flags.fill_null(FALSE)
        for change_type in ("fixed", "type2", "type1"):
            columns = convert_columns_or_raise(batch.rows, self._input_conversions[change_type])
            has_changed = all_false
            for name, values in columns.items():
                is_equal = are_equal(values, self._stored_columns[name].take(stored_indices))
                has_changed = pc.or_(has_changed, pc.invert(is_equal))
            masks[change_type] = has_changed
        return masks

    def _find_errors(self, batch: Batch, masks: Mapping[str, pa.Array]) -> RowErrors:
        """Return an error for each row with a NULL key, or for an output listed in `refuse`."""
        errors = RowErrors()
        key_names = [key.source_name for key in self._reference.input_keys]
        if not self._settings.match_nulls:
            for name in key_names:
                errors.add_where(batch.rows[name].is_null(), name, "a key cannot be NULL")
        for output in self._settings.refuse:
            is_rejected = masks[output]
            if output == "fixed":
                is_rejected = pc.and_not(is_rejected, pc.or_(masks["new"], masks["inferred"]))
            if is_rejected.true_count:
                reasons = join_text(_REJECTION_PREFIXES[output], format_keys(batch.rows, key_names))
                errors.add_where(is_rejected, None, reasons)
        return errors
