"""What a task can do with a SQL database: `ctx.connection(name)` yields a `DatabaseSession`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

lazy import pyarrow as pa

from packtrain.contracts.connection import Session

type Parameters = Sequence[Any] | Mapping[str, Any]
"""Values for `?` markers, in order, or for `:name` markers (in T-SQL, `@name` too)."""


class QueryResult(NamedTuple):
    """The result of a statement or script. `columns` is empty if it has no result set."""

    columns: tuple[str, ...]
    values: list[tuple[Any, ...]]
    changed: int | None
    """The number of rows written, or None if the database does not report it."""
    outputs: tuple[tuple[str, Any], ...] = ()
    """The name and value of each output parameter."""

    def combine_with(self, later: QueryResult, *, first: bool = False) -> QueryResult:
        """Combine this result with `later`, retaining the last result set, or the `first`."""
        retained = self
        if later.columns and not (first and self.columns):
            retained = later
        changed = self.changed
        if later.changed is not None:
            changed = (changed or 0) + later.changed
        return QueryResult(retained.columns, retained.values, changed, self.outputs + later.outputs)

    def as_dicts(self) -> list[dict[str, Any]]:
        """Return each row as a mapping from column name to value."""
        return [dict(zip(self.columns, row, strict=True)) for row in self.values]


class DatabaseSession(Session):
    """An open connection to a SQL database.

    Driver errors are raised as `DatabaseError`. A cancellation interrupts the running statement.
    A `table` parameter is a name as users write it, `name` or `schema.name`; the session quotes it.
    """

    @abstractmethod
    def quote(self, name: str) -> str:
        """Return the column `name` as a quoted identifier."""

    @abstractmethod
    def quote_table(self, table: str) -> str:
        """Return `table` with each part of its name quoted."""

    @abstractmethod
    async def execute(
        self, query: str, parameters: Parameters = (), *, first: bool = False
    ) -> QueryResult:
        """Run the statement or script `query`, and return its last result set, or its `first`."""

    @abstractmethod
    async def table_schema(self, table: str) -> pa.Schema | None:
        """Return the column names and types of `table`, or None if it does not exist."""

    @abstractmethod
    async def query_schema(self, query: str, parameters: Parameters = ()) -> pa.Schema:
        """Return the schema of the batches of `query`. A missing table raises `NotFoundError`."""

    @abstractmethod
    async def open_cursor(self, query: str, parameters: Parameters = ()) -> int:
        """Start reading `query` in bounded memory, and return a cursor ID for `fetch`.

        The rows are a snapshot: the session is usable between fetches, and its later writes are
        not visible through the cursor.
        """

    @abstractmethod
    async def fetch(self, cursor: int, rows: int) -> pa.RecordBatch | None:
        """Return the next batch of `cursor`, of at most `rows` rows, or None at the end."""

    @abstractmethod
    async def close_cursor(self, cursor: int) -> None:
        """Release the resources of `cursor`, unless it is already closed."""

    @abstractmethod
    async def create_table(self, table: str, schema: pa.Schema, keys: Sequence[str] = ()) -> None:
        """Create `table` with the columns of `schema` and the primary key `keys`."""

    @abstractmethod
    async def insert(self, table: str, batch: pa.RecordBatch) -> None:
        """Append `batch` to `table` by the driver's bulk path, matching columns by name."""

    async def lock_table(self, table: str) -> None:
        """Acquire an advisory lock on `table` that lasts until the transaction ends.

        Call it before reading rows that determine what to write. A file database has one writer,
        and so needs no lock.
        """

    @abstractmethod
    async def upsert(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        """Update the rows of `table` that match `batch` on `keys`, and insert the others.

        Keys are compared as `table` compares them. Of several rows for one key, the last is used.
        """

    @abstractmethod
    async def execute_each(self, query: str, batch: pa.RecordBatch) -> None:
        """Run `query` once per row of `batch`, binding the columns to its `?` markers in order."""

    @abstractmethod
    async def begin_attempt(self) -> None:
        """Start work that can be rolled back separately: a savepoint, or else a transaction.

        This is an attempt to write rows, and is unrelated to the attempts of a task.
        """

    @abstractmethod
    async def end_attempt(self, *, keep: bool) -> None:
        """End the innermost attempt, rolling it back unless `keep`.

        After a `RejectedRowError`, the rollback leaves the session usable.
        """
