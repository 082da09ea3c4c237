"""The keys and the buffered inputs of a join."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from packtrain_flow.data.array_conversion import convert_array
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.data.type_conversion import ColumnConversion
from packtrain_flow.execution.materialization import MaterializedRows
from packtrain_flow.execution.step_context import StepContext
from packtrain_flow.files import to_data_type


class JoinKey(NamedTuple):
    """A column of the left input, and the column of the right input that must equal it."""

    left: pa.Field
    right: pa.Field
    common_type: pa.DataType
    operand_name: str
    """The name of the key's buffered copy in `common_type`, on a side with another type."""
    must_convert: bool
    """Whether a value that `common_type` lacks is an error. Otherwise it matches no row."""


class JoinSide:
    """Buffers the `fields` of one input, and each of its `key_fields` in the type of its key."""

    def __init__(
        self,
        context: StepContext,
        fields: Iterable[pa.Field],
        key_fields: Iterable[tuple[pa.Field, JoinKey]],
    ) -> None:
        self.operand_names: list[str] = []
        """For each key, the buffered column that has its values in the common type."""
        self._context = context
        self._conversions: list[tuple[ColumnConversion, bool]] = []
        columns = {field.name: field for field in fields}
        for field, key in key_fields:
            if field.type == key.common_type:
                self.operand_names.append(field.name)
                continue
            self.operand_names.append(key.operand_name)
            key_type = to_data_type(key.common_type)
            conversion = ColumnConversion(field.name, key.operand_name, key_type)
            self._conversions.append((conversion, key.must_convert))
            columns[key.operand_name] = pa.field(key.operand_name, key.common_type)
        self.buffer = MaterializedRows(context, pa.schema(columns.values()))

    def add_operands(self, batch: Batch) -> Batch:
        """Return the input `batch` in the schema of `buffer`. This blocks."""
        # DuckDB's implicit casts would round the keys, and so match different values.
        operands = {}
        for conversion, must_convert in self._conversions:
            name = conversion.source_name
            values, reasons = convert_array(batch.rows[name], conversion.target_type)
            if must_convert:
                self._context.apply_disposition(batch, batch, RowErrors().add(name, reasons))
            operands[conversion.target_name] = values
        return batch.with_columns(self.buffer.schema, operands)

    def add_batches(self, batches: Sequence[Batch]) -> None:
        """Append the input `batches` to `buffer`. This blocks."""
        for batch in batches:
            self.buffer.add(self.add_operands(batch))
