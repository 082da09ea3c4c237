"""The `sql` step."""

import pyarrow as pa
from pydantic import Field

from packtrain.errors import TaskError
from packtrain.model import Text, Type
from packtrain_flow.data.batch import Batch
from packtrain_flow.data.columns import Names, find_field, find_fields
from packtrain_flow.data.type_conversion import convert_columns, fit_type, plan_conversion
from packtrain_flow.database.row_writer import RowWriter
from packtrain_flow.execution.step_context import StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.files import Notation
from packtrain_flow.steps.batch_writer import DatabaseBatchWriter, PreparedBatch


class SqlCommand(StepType):
    """Executes `query` for each row, with the columns `parameters` bound to its `?` markers."""

    dispositions = ("fail", "redirect", "ignore")
    has_side_effects = True

    connection: Text
    query: Text
    parameters: Names = ()
    types: dict[str, Type] = Field(default_factory=dict)
    autocommit: bool = False

    def get_write_connection(self) -> tuple[str, bool]:
        return self.connection, self.autocommit

    async def check_without_inputs(self, context: StepContext) -> None:
        await context.get_database(self.connection)

    async def plan(self, context: StepContext) -> StepPlan:
        names = [field.name for field in find_fields(context.input_schema, self.parameters)]
        if self.query.count("?") < len(names):
            raise TaskError(f"the query needs a ? for each of its {len(names)} parameters")
        declared_types = {
            find_field(context.input_schema, name, "types"): data_type
            for name, data_type in self.types.items()
        }
        conversions = [
            plan_conversion(field, field.name, fit_type(data_type, field), Notation(lenient=True))
            for field, data_type in declared_types.items()
        ]
        database = await context.get_database(self.connection)

        def bind_parameters(batch: Batch) -> PreparedBatch:
            converted, errors = convert_columns(batch.rows, conversions)
            if not names:  # only the number of rows is used
                return PreparedBatch(batch, batch.rows, errors)
            columns = [converted.get(name, batch.rows[name]) for name in names]
            return PreparedBatch(batch, pa.record_batch(columns, names=names), errors)

        async def execute_query(rows: pa.RecordBatch) -> None:
            if names:
                if not await database.session.try_execute_as_set(self.query, rows):
                    await database.session.execute_each(self.query, rows)
                return
            for _ in range(len(rows)):
                await database.session.execute(self.query)

        async def run() -> None:
            writer = DatabaseBatchWriter(context, RowWriter(database, execute_query))
            async for batch in context.inputs[0]:
                if conversions:
                    prepared = await context.run_in_thread(bind_parameters, batch)
                else:
                    prepared = bind_parameters(batch)
                await writer.write_batch(prepared)

        required_columns = [*names, *(field.name for field in declared_types)]
        return StepPlan(context.get_passthrough_outputs(), run, required_columns=required_columns)
