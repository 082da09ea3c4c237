"""Advancing of sequences past explicit values, so that the next generated value is unique."""

from collections.abc import Awaitable, Callable

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.contracts.database_session import QueryResult
from packtrain_sql.postgres.table_definition import TableDefinition

# A value beyond the bounds cannot collide, and a cycling sequence repeats its values in any case.
_ADVANCE = """
    SELECT setval(seqrelid, furthest) FROM {sequence} AS state, pg_sequence, LATERAL (
        SELECT CASE WHEN seqincrement > 0 THEN {maximum:d} ELSE {minimum:d} END::int8 AS furthest
    ) AS written
    WHERE seqrelid = state.tableoid AND NOT seqcycle AND furthest BETWEEN seqmin AND seqmax
        AND CASE WHEN seqincrement > 0 THEN furthest >= last_value ELSE furthest <= last_value END
"""


class SequenceTracker:
    """Collects the range of the values that were written instead of each sequence's."""

    def __init__(self, run_command: Callable[..., Awaitable[QueryResult]]) -> None:
        self._run_command = run_command
        self._ranges: dict[str, tuple[int, int]] = {}

    def record_batch(self, table: TableDefinition, batch: pa.RecordBatch) -> None:
        """Record the values of `batch`, which is being written to `table`."""
        for name in batch.schema.names:
            column = table.columns[name]
            if not (column.sequence and column.can_set_sequence):
                continue
            try:
                extremes = pc.min_max(batch[name].cast(pa.int64())).as_py()
            except pa.ArrowInvalid, pa.ArrowNotImplementedError:
                continue  # these are not values that a sequence generates
            if extremes["min"] is not None:
                bounds = [*extremes.values(), *self._ranges.get(column.sequence, ())]
                self._ranges[column.sequence] = min(bounds), max(bounds)

    def clear(self) -> None:
        """Discard the recorded values, whose rows were not stored."""
        self._ranges = {}

    async def advance_sequences(self) -> None:
        """Advance each sequence past its recorded values. None is ever moved backwards."""
        while self._ranges:
            sequence, (minimum, maximum) = self._ranges.popitem()
            query = _ADVANCE.format(sequence=sequence, minimum=minimum, maximum=maximum)
            await self._run_command(query)
