"""The properties of a table that determine how rows are written to it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import pyarrow as pa

from packtrain.errors import format_unknown_name
from packtrain_sql.arrow.value_checks import ColumnLimits
from packtrain_sql.errors import DatabaseError
from packtrain_sql.postgres import type_mapping
from packtrain_sql.postgres.type_mapping import ColumnType
from packtrain_sql.session.interface import DefaultSource, TextNormalization


class Column(NamedTuple):
    """A column of a table, as `catalog.TABLE_DEFINITION` describes it."""

    name: str
    type: ColumnType
    definition: str
    """The SQL type and the collation, as in CREATE TABLE."""
    has_deterministic_collation: bool
    equality_operator: str
    """Qualified, since the operator of an extension's type may not be on the search path."""
    has_default: bool
    identity: str
    """`a` for GENERATED ALWAYS, `d` for BY DEFAULT, and otherwise empty."""
    is_generated: bool
    sequence: str | None
    """The quoted name of the sequence from which it gets its default."""
    can_set_sequence: bool | None

    @property
    def default_source(self) -> DefaultSource | None:
        if self.identity:
            return "identity"
        if self.sequence:
            return "sequence"
        return "default" if self.has_default else None

    @property
    def normalization(self) -> TextNormalization | None:
        normalization = type_mapping.get_normalization(self.type)
        if self.has_deterministic_collation:
            return normalization
        return "collated" if normalization in (None, "collated") else "parsed"


class TableDefinition(NamedTuple):
    """The definition of the table whose quoted name is `name`."""

    name: str
    columns: Mapping[str, Column]
    limits: Mapping[str, ColumnLimits]
    unique_indexes: list[tuple[list[str], bool]]
    """The columns of each unique index, and whether ON CONFLICT can use it."""
    accepts_copy: bool
    """Whether COPY has the same effect as INSERT."""

    @classmethod
    def parse(cls, name: str, raw_definition: str) -> Self:
        """Return the table `name` from `raw_definition`, the result of the catalog query."""
        properties = json.loads(raw_definition)
        columns = {raw["name"]: _parse_column(raw) for raw in properties["columns"] or ()}
        limits = {column.name: type_mapping.get_limits(column.type) for column in columns.values()}
        unique_indexes = properties["unique_indexes"] or []
        return cls(name, columns, limits, unique_indexes, properties["accepts_copy"])

    def to_schema(self) -> pa.Schema:
        return pa.schema(
            type_mapping.to_arrow_field(name, column.type) for name, column in self.columns.items()
        )

    def ensure_writable(self, column_names: Sequence[str]) -> None:
        """Raise `DatabaseError` unless an INSERT can assign each of `column_names`."""
        for name in column_names:
            if name not in self.columns:
                message = format_unknown_name("column", name, self.columns)
                raise DatabaseError(f"table {self.name}: {message}")
            if self.columns[name].is_generated:
                raise DatabaseError(
                    f"cannot write the column '{name}' of {self.name}, since it is generated; "
                    "list the other 'columns'"
                )

    def can_copy(self, schema: pa.Schema) -> bool:
        """Return True if COPY stores rows of `schema` as an INSERT would."""
        return self.accepts_copy and not any(
            type_mapping.get_transfer_type(field, self.columns[field.name].type) for field in schema
        )

    def supports_on_conflict(self, column_names: Sequence[str], keys: Sequence[str]) -> bool:
        """Return True if ON CONFLICT on `keys` is equivalent to an UPDATE plus an INSERT.

        A row that it turns into an update has evaluated the defaults of the omitted columns, and
        has been checked for NOT NULL, so `column_names` must be complete.
        """
        matches = [is_usable for names, is_usable in self.unique_indexes if set(names) == set(keys)]
        return matches == [True] and len(column_names) == len(self.columns)


def _parse_column(raw_column: dict[str, Any]) -> Column:
    return Column(**raw_column)._replace(type=ColumnType(*raw_column["type"]))
