"""The SQL that inserts or upserts rows through a temporary table."""

import hashlib
from collections.abc import Iterable, Sequence

import pyarrow as pa

from packtrain_sql.arrow.write_tags import allows_rounding
from packtrain_sql.postgres import type_mapping
from packtrain_sql.postgres.dialect import SYNTAX
from packtrain_sql.postgres.table_definition import TableDefinition
from packtrain_sql.script.sql_builder import ROW_INDEX_COLUMN, build_delete_superseded, join_columns


class StagingTable:
    """A temporary table for rows of `schema` that go to `target`, by `keys` if there are any.

    The commit drops it, so that a pooled connection passes nothing on to its next client.
    """

    def __init__(
        self, target: TableDefinition, schema: pa.Schema, keys: Sequence[str] = ()
    ) -> None:
        self._target = target
        self.column_names: list[str] = schema.names
        self._keys = keys
        self._needs_deduplication = not all(self._is_distinct(schema.field(key)) for key in keys)
        self._has_row_index = self._needs_deduplication or not keys
        self._definitions = []
        expressions = []
        for field in schema:
            column = target.columns[field.name]
            name = SYNTAX.quote(field.name)
            if transfer_type := type_mapping.get_transfer_type(field, column.type):
                self._definitions.append(f"{name} {transfer_type}")
                expressions.append(f"{name}::{column.type.declaration}")
            else:
                self._definitions.append(f"{name} {column.definition}")
                expressions.append(name)
        if self._has_row_index:
            self._definitions.append(f"{ROW_INDEX_COLUMN} int8")
        digest = hashlib.sha256(repr(self._definitions).encode()).hexdigest()
        self.name = f"pg_temp.packtrain_stage_{digest[:16]}"
        self._rows_query = f"SELECT {', '.join(expressions)} FROM {self.name}"
        self._identity_names = [
            name for name in self.column_names if target.columns[name].identity == "a"
        ]

    def _is_distinct(self, key: pa.Field) -> bool:
        """Return True if the target compares the values of `key` as Arrow does."""
        column = self._target.columns[key.name]
        is_binary = type_mapping.has_binary_equality(key, column.type)
        return is_binary and column.has_deterministic_collation and not allows_rounding(key)

    def add_row_index(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch` with all columns of this table."""
        if not self._has_row_index:
            return batch
        return batch.append_column(ROW_INDEX_COLUMN, pa.arange(0, len(batch)))

    def build_reset(self) -> str:
        """Return the SQL that creates this table, or empties it."""
        definitions = ", ".join(self._definitions)
        return (
            f"CREATE TEMPORARY TABLE IF NOT EXISTS {self.name} ({definitions}) ON COMMIT DROP; "
            f"TRUNCATE {self.name}"
        )

    def build_insert(self, condition: str = "true") -> str:
        """Return the statement that appends the rows with `condition` to the target, in order."""
        query = f"{self._rows_query} WHERE {condition} ORDER BY {ROW_INDEX_COLUMN}"
        return self._build_insert(query)

    def _build_insert(self, query: str) -> str:
        columns = join_columns(SYNTAX, self.column_names)
        return f"INSERT INTO {self._target.name} ({columns}) OVERRIDING SYSTEM VALUE {query}"

    def build_deduplication(self) -> str | None:
        """Return the statement that retains the last row for each key, if one is needed."""
        if not self._needs_deduplication:
            return None
        return build_delete_superseded(SYNTAX, self.name, self._keys)

    def build_identity_checks(self) -> dict[str, str]:
        """Return a query for each GENERATED ALWAYS column: the values that would update it."""
        return {
            name: (
                f"SELECT s.{SYNTAX.quote(name)}::text FROM ({self._rows_query}) AS s "
                f"JOIN {self._target.name} AS t ON {self._build_key_condition()} WHERE "
                + join_columns(SYNTAX, [name], "t.{0} IS DISTINCT FROM s.{0} LIMIT 1")
            )
            for name in self._identity_names
            if name not in self._keys
        }

    def build_insert_on_conflict(self) -> str:
        """Return one statement with the effect of `build_merge`."""
        action = "NOTHING"
        if assignments := self._build_assignments("excluded"):
            action = f"UPDATE SET {assignments}"
        keys = join_columns(SYNTAX, self._keys)
        return f"{self._build_insert(self._rows_query)} ON CONFLICT ({keys}) DO {action}"

    def build_update(self, assignments: str) -> str:
        """Return an UPDATE with `assignments` of the target (alias `t`) from the rows (`s`)."""
        return (
            f"UPDATE {self._target.name} AS t SET {assignments} "
            f"FROM ({self._rows_query}) AS s WHERE {self._build_key_condition()}"
        )

    def build_merge(self) -> Iterable[str]:
        """Yield the UPDATE and the INSERT that upsert the rows."""
        target = f"{self._target.name} AS t"
        rows = f"({self._rows_query}) AS s"
        condition = self._build_key_condition()
        if assignments := self._build_assignments("s"):
            yield self.build_update(assignments)
        yield self._build_insert(
            f"SELECT * FROM {rows} WHERE NOT EXISTS (SELECT FROM {target} WHERE {condition})"
        )

    def _build_assignments(self, source_alias: str) -> str:
        names = [
            name for name in self.column_names if name not in (*self._keys, *self._identity_names)
        ]
        return join_columns(SYNTAX, names, f"{{0}} = {source_alias}.{{0}}")

    def _build_key_condition(self) -> str:
        conditions = []
        for key in self._keys:
            name = SYNTAX.quote(key)
            conditions.append(f"t.{name} {self._target.columns[key].equality_operator} s.{name}")
        return " AND ".join(conditions)
