"""The settings for a sort order, and their translation to SQL."""

import re
from collections.abc import Callable
from typing import Annotated, ClassVar

import pyarrow as pa
from pydantic import AfterValidator

from packtrain.errors import TaskError
from packtrain.model import Settings
from packtrain_flow.data.columns import (
    ColumnSelector,
    NonEmptyNames,
    find_field,
    match_names,
    select_text_columns,
)
from packtrain_flow.execution.step_context import StepContext


def _validate_collation(collation: str) -> str:
    if not re.fullmatch("[a-z]{2,3}(_[A-Z]{2})?", collation):
        raise ValueError("expected a language, like en or de_AT")
    return collation


class SortSpec(Settings):
    """A sort order. Each item of `by` is a column name, optionally followed by `asc` or `desc`."""

    short_form: ClassVar[str | None] = "by"

    by: NonEmptyNames
    ignore_case: ColumnSelector = False
    collation: Annotated[str, AfterValidator(_validate_collation)] | None = None


class SqlOrdering:
    """Translates `spec` to SQL for rows of `schema`, and collects its errors in `context`.

    `get_column_sql` returns the SQL expression for a column name.
    """

    def __init__(
        self,
        spec: SortSpec,
        context: StepContext,
        schema: pa.Schema,
        get_column_sql: Callable[[str], str],
    ) -> None:
        self.keys: list[str] = []
        """One expression for each sort key. Rows that are equal in all of them are adjacent."""
        self.terms: list[str] = []
        """The terms of the ORDER BY clause."""
        self.column_names: list[str] = []
        """The columns that the keys read."""
        self._collation = spec.collation
        self._schema = schema
        self._get_column_sql = get_column_sql
        self._case_insensitive_names = select_text_columns(spec.ignore_case, schema)
        for sort_key in spec.by:
            with context.collect_errors():
                self._add_key(sort_key)

    def _add_key(self, sort_key: str) -> None:
        name = sort_key
        direction = "NULLS FIRST"
        match = re.fullmatch(r"(?i)(.+?) +(asc|desc)", sort_key)
        if match and not match_names(self._schema.names, sort_key):
            name = match[1]
            if match[2].lower() == "desc":
                direction = "DESC NULLS LAST"
        field = find_field(self._schema, name)
        if pa.types.is_nested(field.type):
            raise TaskError(f"cannot sort by '{field.name}', which has the type {field.type}")
        self.column_names.append(field.name)
        key = self._get_column_sql(field.name)
        if field.name in self._case_insensitive_names:
            key = f"lower({key})"
        self.keys.append(key)
        terms = [key]
        if self._collation and pa.types.is_string(field.type):
            # As in a dictionary, hyphens and apostrophes only break ties.
            letters = f"translate({key}, '-''', '')"
            terms = [f"icu_sort_key({letters}, '{self._collation}')", f"length({key})", key]
        self.terms += [f"{term} {direction}" for term in terms]
