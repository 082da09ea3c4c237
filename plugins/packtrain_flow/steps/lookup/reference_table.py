"""The in-memory reference table in which the `lookup` and `changes` steps search for keys."""

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from packtrain.errors import TaskError
from packtrain.expressions import Family
from packtrain.model import Type
from packtrain_flow.data.array_conversion import convert_array
from packtrain_flow.data.columns import create_field, find_fields, format_type_mismatch
from packtrain_flow.data.keys import KeyComparison
from packtrain_flow.data.type_conversion import (
    ColumnConversion,
    convert_columns_or_raise,
    fit_type,
    plan_conversion,
)
from packtrain_flow.database.sessions import TableSource
from packtrain_flow.files import Notation, to_data_type
from packtrain_flow.steps.lookup.key_index import KeyIndex
from packtrain_sql.arrow.logical_types import is_placeholder
from packtrain_sql.arrow.scalars import make_null_scalar


class ReferenceSettings(TableSource, KeyComparison):
    """The keys that select a reference table and specify how its keys are compared."""

    types: dict[str, Type] = Field(default_factory=dict)
    """Overrides the types that the database reports for columns of the reference."""


class ReferenceTable:
    """Indexes reference rows of `source_schema`. Call `add_key` for each key, and then `load`."""

    key_index: KeyIndex

    def __init__(self, settings: ReferenceSettings, source_schema: pa.Schema) -> None:
        self.input_keys: list[ColumnConversion] = []
        self.reference_keys: list[ColumnConversion] = []
        self._settings = settings
        self._declared_conversions: dict[str, ColumnConversion] = {}
        declared_fields = find_fields(source_schema, settings.types, "types")
        for field, data_type in zip(declared_fields, settings.types.values(), strict=True):
            conversion = plan_conversion(
                field, field.name, fit_type(data_type, field), Notation(lenient=True)
            )
            self._declared_conversions[field.name] = conversion
        self.schema = pa.schema(map(self._get_declared_field, source_schema))
        """`source_schema` with the declared `types`."""

    def _get_declared_field(self, field: pa.Field) -> pa.Field:
        conversion = self._declared_conversions.get(field.name)
        if conversion is None:
            return field
        return create_field(field.name, conversion.target_type)

    def add_key(self, input_field: pa.Field, reference_field: pa.Field) -> None:
        """Compare `input_field` with `reference_field`, in the type of the latter.

        An input value that cannot be converted to that type matches no row.
        """
        input_type = to_data_type(input_field.type)
        key_type = to_data_type(reference_field.type)
        if is_placeholder(reference_field):
            key_type = input_type
        if input_type.family is not key_type.family or input_type.family is Family.OBJECT:
            raise TaskError(format_type_mismatch(input_field, reference_field))
        name = input_field.name
        self.input_keys.append(ColumnConversion(name, name, key_type))
        self.reference_keys.append(ColumnConversion(reference_field.name, name, key_type))

    def apply_declared_types(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return the reference `rows`, converted to the declared `types`."""
        if not self._declared_conversions:
            return rows
        converted = convert_columns_or_raise(rows, self._declared_conversions.values())
        names = rows.schema.names
        columns = [
            converted.get(name, column) for name, column in zip(names, rows.columns, strict=True)
        ]
        return pa.record_batch(columns, names=names)

    def load(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Build `key_index` from the reference `rows`, and return them in their declared types."""
        rows = self.apply_declared_types(rows)
        key_columns = [
            convert_columns_or_raise(rows, [key])[key.target_name] for key in self.reference_keys
        ]
        self.key_index = KeyIndex(key_columns, self._settings)
        return rows

    def find_codes(self, input_rows: pa.RecordBatch) -> pa.Array:
        """Return the code in `key_index` for the key of each of `input_rows`, or NULL."""
        converted_keys = [
            convert_array(input_rows[key.source_name], key.target_type) for key in self.input_keys
        ]
        codes = self.key_index.find_codes([values for values, _ in converted_keys])
        for _, reasons in converted_keys:
            if reasons is not None:  # a failed conversion yields NULL, which must not match NULL
                codes = pc.if_else(reasons.is_null(), codes, make_null_scalar(codes.type))
        return codes
