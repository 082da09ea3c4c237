"""A buffer of Arrow batches that spills from memory to a temporary file.

A session reads a query's complete result into a spool. A cursor therefore holds no lock, never
sees the rows that its own flow writes, and stays valid whatever else its session does. Flow steps
that need all their input, such as `sort`, buffer it in a spool too.
"""

import tempfile
from collections.abc import Callable
from typing import IO

import pyarrow as pa

_DEFAULT_MEMORY_BYTES = 16 << 20
_MAX_TAKE_BYTES = 64 << 20


class Spool:
    """Buffers batches in memory up to `max_memory_bytes`, and in a temporary file beyond that.

    Add all batches first, then read them with `take` or `open_reader`. `schema` defaults to that
    of the first non-empty batch. While `can_retain(byte_count)` is true, the batches stay in memory
    beyond `max_memory_bytes`. All methods block.
    """

    def __init__(
        self,
        schema: pa.Schema | None = None,
        max_memory_bytes: int = _DEFAULT_MEMORY_BYTES,
        can_retain: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.row_count = 0
        self._schema = schema
        self._max_memory_bytes = max_memory_bytes
        self._can_retain = can_retain
        self._byte_count = 0
        self._batches: list[pa.RecordBatch] = []
        self._file: IO[bytes] | None = None
        self._writer: pa.RecordBatchStreamWriter | None = None
        self._take_reader: pa.RecordBatchReader | None = None
        self._read_ahead: list[pa.RecordBatch] = []

    @property
    def is_spilled(self) -> bool:
        """Whether the batches are in the temporary file."""
        return self._file is not None

    def add(self, batch: pa.RecordBatch) -> None:
        """Append `batch`, unless it has no rows."""
        if not batch.num_rows:
            return
        if self._schema is None:
            self._schema = batch.schema
        self._batches.append(batch)
        self.row_count += batch.num_rows
        self._byte_count += batch.get_total_buffer_size()
        if self._byte_count <= self._max_memory_bytes:
            return
        if self.is_spilled or not self._can_retain(self._byte_count):
            self._spill_batches()

    def _spill_batches(self) -> None:
        if self._writer is None:
            # The file has no name, so it is removed even if the process is killed.
            self._file = tempfile.TemporaryFile(prefix="packtrain-")  # noqa: SIM115
            self._writer = pa.ipc.new_stream(self._file, self._schema)
        for batch in self._batches:
            self._writer.write_batch(batch)
        self._batches.clear()

    def open_reader(self) -> pa.RecordBatchReader:
        """Return a reader that starts at the first batch. It invalidates any earlier reader."""
        if self._file is None:
            return pa.Table.from_batches(self._batches, self._schema).to_reader()
        self._file.seek(0)
        return pa.ipc.open_stream(self._file)

    def take(self, max_rows: int) -> pa.RecordBatch | None:
        """Return the next `max_rows` rows, or None after the last row.

        The result is shorter at the end of the spool, and once it exceeds `_MAX_TAKE_BYTES`.
        """
        if not self.row_count:
            return None
        self._fill_read_ahead(max_rows)
        if not self._read_ahead:
            return None
        rows = self._read_ahead[0]
        if len(self._read_ahead) > 1:
            rows = pa.concat_batches(self._read_ahead)
        self._read_ahead = []
        if rows.num_rows > max_rows:
            self._read_ahead.append(rows.slice(max_rows))
        return rows.slice(0, max_rows)

    def _fill_read_ahead(self, max_rows: int) -> None:
        if self._take_reader is None:
            self._take_reader = self.open_reader()
        row_count = sum(batch.num_rows for batch in self._read_ahead)
        byte_count = sum(batch.nbytes for batch in self._read_ahead)
        while row_count < max_rows and byte_count <= _MAX_TAKE_BYTES:
            batch = next(self._take_reader, None)
            if batch is None:
                return
            self._read_ahead.append(batch)
            row_count += batch.num_rows
            byte_count += batch.nbytes

    def close(self) -> None:
        """Release the buffered batches and the temporary file."""
        self._batches.clear()
        if self._file is not None:
            self._file.close()
