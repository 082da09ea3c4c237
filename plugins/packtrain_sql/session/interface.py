"""The interface that every driver implements."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

lazy import pyarrow as pa

from packtrain.contracts.database_session import DatabaseSession
from packtrain.expressions import DataType
from packtrain_sql.script.sql_builder import NullOrAfter

type DefaultSource = Literal["default", "identity", "sequence"]
"""The source of a column's value when an insert omits it. A sequence is both of the others."""

type TextNormalization = Literal["padded", "uuid", "collated", "parsed"]
"""Why two different strings can be equal in a column.

- `padded`: it pads them with spaces.
- `uuid`: it formats them as a canonical UUID.
- `collated`: it stores them unchanged, and `group_equal_keys` determines which are equal.
- `parsed`: like `collated`, but it stores them in the form that `round_trip_values` returns.
"""

type Rejections = dict[int, tuple[str | None, str]]
"""The column, if known, and the error message of each rejected row, by the row's index."""


class OutputParameter(NamedTuple):
    """A parameter that the statement sets. It is returned in `QueryResult.outputs` as `name`."""

    name: str
    type: DataType
    value: Any = None
    """The initial value."""


class CascadingKey(NamedTuple):
    """The foreign key `name` on `columns` of the quoted `child_table`."""

    name: str
    child_table: str
    columns: Sequence[str]
    action: str
    """The ON DELETE action: CASCADE, SET NULL or SET DEFAULT."""


class SqlSession(DatabaseSession):
    """Adds the operations that flows and the built-in tasks need."""

    dialect: ClassVar[str]
    supports_streaming: ClassVar[bool] = False
    """Whether `stream_insert` is faster than `insert`, and `end_attempt` can roll it all back."""

    async def get_default_sources(self, table: str) -> dict[str, DefaultSource]:
        """Return the columns of `table` that are known to get a value if an insert omits them."""
        return {}

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        """Return the columns of `table` in which two different strings can be equal."""
        return {}

    async def group_equal_keys(self, table: str, batch: pa.RecordBatch) -> list[int]:
        """Return, for each row of `batch`, the index of the first row that is equal in `table`.

        Each column of `batch` is compared as the column of `table` with its name compares values.
        """
        raise NotImplementedError

    async def round_trip_values(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch` as a query would return it after an insert into `table`.

        It does not change `table`. A value that its column cannot store is a `RejectedRowError`.
        """
        return batch

    async def check_write(
        self, table: str, columns: Sequence[str], *, create: bool = False
    ) -> None:
        """Raise `DatabaseError` if `columns` of `table` cannot be written or, if `create`, made."""

    async def insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        """Like one `insert` for each row, but return each `ConstraintError` and continue.

        Call it within an attempt. Return None, having written nothing, if the driver cannot do
        this for `table`. Any other error is raised for the entire `batch`.
        """
        return None

    async def stream_insert(self, table: str, batch: pa.RecordBatch) -> None:
        """Like `insert`, within an attempt, but a later call or `flush` may raise the error."""
        await self.insert(table, batch)

    async def flush(self) -> None:
        """Wait until the database has accepted all streamed rows. Call it before `end_attempt`."""

    async def delete_all_rows(self, table: str) -> None:
        """Empty `table`. If that would change another table, raise `ReferencedTableError`."""
        await self.execute(f"DELETE FROM {self.quote_table(table)}")

    @abstractmethod
    async def update_rows(
        self,
        table: str,
        batch: pa.RecordBatch,
        keys: Sequence[str],
        condition: NullOrAfter | None = None,
    ) -> None:
        """Assign the other columns of `batch` in the rows of `table` that match it on `keys`.

        No two rows of `batch` may have equal `keys`. Only rows that meet `condition` are updated.
        """

    async def try_execute_as_set(self, query: str, batch: pa.RecordBatch) -> bool:
        """Like `execute_each`, in one statement. Return False if that could have another effect.

        A `RejectedRowError` may concern a row that `execute_each` would not write, so retry with
        smaller batches. For a small batch it always returns False.
        """
        return False
