"""Writes rows to a database, and identifies those that it rejects."""

from collections.abc import Awaitable, Callable, Iterable

import pyarrow as pa

from packtrain_flow.data.batch import RowError
from packtrain_flow.data.error_isolation import isolate_errors
from packtrain_flow.database.sessions import Database
from packtrain_sql.errors import ConstraintError, RejectedRowError
from packtrain_sql.session.interface import Rejections

_MIN_SET_ROWS = 4
"""Fewer rows are bisected in less time than a driver needs to find violations as a set."""


class RowWriter:
    """Writes rows to `database` with `write`, which raises `RejectedRowError` for an invalid row.

    `write_valid` behaves like `SqlSession.insert_valid_rows`. The errors that it does not return
    are located by bisection.
    """

    def __init__(
        self,
        database: Database,
        write: Callable[[pa.RecordBatch], Awaitable[None]],
        write_valid: Callable[[pa.RecordBatch], Awaitable[Rejections | None]] | None = None,
    ) -> None:
        self._database = database
        self._write = write
        self._write_valid = write_valid
        self.expects_violations = False
        """True if the last rows violated a constraint, so the next ones start at `write_valid`."""

    async def try_write_all(self, batches: Iterable[pa.RecordBatch]) -> bool:
        """Write `batches` in one attempt. If a row is rejected, undo it and return False."""
        async with self._database.lock:
            error = await self._database.attempt_write(self._write_each, batches)
        self.expects_violations = isinstance(error, ConstraintError)
        return error is None

    async def _write_each(self, batches: Iterable[pa.RecordBatch]) -> None:
        for rows in batches:
            await self._write(rows)

    async def write_valid_rows(
        self, rows: pa.RecordBatch, *, stop_at_first_error: bool
    ) -> Rejections:
        """Write the `rows` that the database accepts, and return the errors of the others."""
        if stop_at_first_error or self._write_valid is None:
            return await self._database.write_valid_items(
                rows, self._write, stop_at_first_error=stop_at_first_error
            )
        rejections: Rejections = {}

        async def attempt_range(indices: range) -> RowError | None:
            row_slice = rows[indices.start : indices.stop]
            result = await self._attempt_slice(row_slice)
            if isinstance(result, RejectedRowError):
                return result.column, str(result)
            rejections.update((indices[index], error) for index, error in result.items())
            return None

        async with self._database.lock:
            isolated_errors = await isolate_errors(range(len(rows)), attempt_range)
        return rejections | isolated_errors

    async def _attempt_slice(self, rows: pa.RecordBatch) -> Rejections | RejectedRowError:
        """Write the valid `rows` and return the others, or write none and return the error."""
        is_set = len(rows) >= _MIN_SET_ROWS
        if is_set and self.expects_violations:
            result = await self._attempt_set(rows)
            if result is not None:
                return result
            is_set = False
        error = await self._database.attempt_write(self._write, rows)
        if error is None:
            return {}
        if is_set and isinstance(error, ConstraintError):
            result = await self._attempt_set(rows)
            if result is not None:
                return result
        return error

    async def _attempt_set(self, rows: pa.RecordBatch) -> Rejections | RejectedRowError | None:
        """Call `write_valid` in an attempt. Return None if it does not support `rows`."""
        rejections = None

        async def write_valid(rows: pa.RecordBatch) -> None:
            nonlocal rejections
            assert self._write_valid is not None
            rejections = await self._write_valid(rows)

        error = await self._database.attempt_write(write_valid, rows)
        self.expects_violations = bool(rejections) and error is None
        return error or rejections
