"""Inserts the staged rows that a table accepts, in one call to the server.

Queries on the table's constraints predict the invalid rows. A temporary function inserts each of
those alone, and the rows between them together, so the server decides every row and reports every
error. Only a failure that was not predicted, such as a trigger's, is located by bisection.
"""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from packtrain.contracts.database_session import QueryResult
from packtrain_sql.postgres.dialect import SYNTAX
from packtrain_sql.postgres.errors import create_row_error
from packtrain_sql.postgres.staging import StagingTable
from packtrain_sql.script.sql_builder import ROW_INDEX_COLUMN, join_columns
from packtrain_sql.session.interface import Rejections

type _RunCommand = Callable[..., Awaitable[QueryResult]]

_FUNCTION = "pg_temp.packtrain_insert_valid_rows"
_INDEX = "packtrain_stage_index"
_COLUMN_NAMES = """ARRAY(
    SELECT attname FROM unnest({numbers}) WITH ORDINALITY AS key (number, position)
    JOIN pg_attribute ON attrelid = {table} AND attnum = number ORDER BY position
)"""
# A foreign key to the table itself is omitted: one statement may contain the referenced row.
_CONSTRAINTS = f"""
    SELECT json_build_object(
        'not_null', ARRAY(
            SELECT attname FROM pg_attribute WHERE attrelid = t.id AND attnum > 0 AND attnotnull
        ),
        'checks', ARRAY(
            SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint
            WHERE conrelid = t.id AND contype = 'c'
        ),
        'unique_keys', ARRAY(
            SELECT to_json({_COLUMN_NAMES.format(numbers="key_numbers", table="t.id")})
            FROM pg_index, LATERAL (SELECT (indkey::int2[])[:indnkeyatts - 1] AS key_numbers) AS k
            WHERE indrelid = t.id AND indisunique AND indexprs IS NULL AND indpred IS NULL
        ),
        'foreign_keys', ARRAY(
            SELECT json_build_array(
                {_COLUMN_NAMES.format(numbers="conkey", table="conrelid")},
                confrelid::regclass::text,
                {_COLUMN_NAMES.format(numbers="confkey", table="confrelid")}
            )
            FROM pg_constraint
            WHERE conrelid = t.id AND contype = 'f' AND confrelid != t.id AND conparentid = 0
        )
    )::text
    FROM (SELECT to_regclass(?)::oid AS id) AS t
"""
# The prefix distinguishes the variables in `insert` from the table's columns. A prediction is only
# a hint, so one that fails, for example for a missing privilege, is skipped.
_FUNCTION_BODY = """
    #variable_conflict use_column
    DECLARE
        prediction text;
        suspects int8[] := ARRAY[row_count];
        predicted int8[];
        boundary int8;
        packtrain_start int8 := 0;
        packtrain_stop int8;
        slice_size int8 := row_count;
    BEGIN
        FOREACH prediction IN ARRAY predictions LOOP
            BEGIN
                EXECUTE 'SELECT ARRAY(' || prediction || ')' INTO predicted;
                suspects := suspects || predicted;
            EXCEPTION WHEN OTHERS THEN NULL;
            END;
        END LOOP;
        FOR boundary IN
            SELECT DISTINCT least(suspect + side, row_count)
            FROM unnest(suspects) AS suspect, generate_series(0, 1) AS side ORDER BY 1
        LOOP
            WHILE packtrain_start < boundary LOOP
                packtrain_stop := least(packtrain_start + slice_size, boundary);
                BEGIN
                    {insert};
                    slice_size := least(slice_size + slice_size / 2 + 1, row_count);
                    packtrain_start := packtrain_stop;
                EXCEPTION WHEN integrity_constraint_violation OR data_exception
                    OR with_check_option_violation OR raise_exception THEN
                    IF packtrain_stop - packtrain_start > 1 THEN
                        slice_size := greatest(1, (packtrain_stop - packtrain_start) / 4);
                    ELSE
                        GET STACKED DIAGNOSTICS message = MESSAGE_TEXT, hint = PG_EXCEPTION_HINT,
                            detail = PG_EXCEPTION_DETAIL, failed_column = COLUMN_NAME;
                        row_index := packtrain_start;
                        RETURN NEXT;
                        packtrain_start := packtrain_stop;
                    END IF;
                END;
            END LOOP;
        END LOOP;
    END
"""
_CREATE_FUNCTION = f"""
    CREATE FUNCTION {_FUNCTION} (row_count int8, predictions text[])
    RETURNS TABLE (row_index int8, message text, detail text, hint text, failed_column text)
    LANGUAGE plpgsql AS $packtrain${{body}}$packtrain$
"""


async def insert_valid_rows(
    run_command: _RunCommand, table: str, staging_table: StagingTable, row_count: int
) -> Rejections:
    """Insert the `row_count` rows of `staging_table` into the quoted `table`. Return the errors."""
    ((raw_constraints,),) = (await run_command(_CONSTRAINTS, table)).values
    queries = list(_build_predictions(table, staging_table, json.loads(raw_constraints)))
    insert = staging_table.build_insert(
        f"{ROW_INDEX_COLUMN} >= packtrain_start AND {ROW_INDEX_COLUMN} < packtrain_stop"
    )
    await run_command(
        f"CREATE INDEX {_INDEX} ON {staging_table.name} ({ROW_INDEX_COLUMN}); "
        + _CREATE_FUNCTION.format(body=_FUNCTION_BODY.format(insert=insert))
    )
    result = await run_command(f"SELECT * FROM {_FUNCTION}(?, ?)", row_count, queries)
    await run_command(f"DROP FUNCTION {_FUNCTION}; DROP INDEX pg_temp.{_INDEX}")
    errors = {index: create_row_error(*diagnostics) for index, *diagnostics in result.values}
    return {index: (error.column, str(error)) for index, error in errors.items()}


def _build_predictions(
    table: str, staging_table: StagingTable, constraints: Mapping[str, Any]
) -> Iterator[str]:
    """Yield queries for the indices of the staged rows that may violate `constraints`."""
    staged_names = set(staging_table.column_names)
    select_rows = f"SELECT {ROW_INDEX_COLUMN} FROM {staging_table.name} AS s WHERE"
    if required_names := [name for name in constraints["not_null"] if name in staged_names]:
        yield f"{select_rows} {join_columns(SYNTAX, required_names, '{0} IS NULL', ' OR ')}"
    for expression in constraints["checks"]:
        yield f"{select_rows} NOT ({expression})"
    for names in filter(staged_names.issuperset, constraints["unique_keys"]):
        yield f"{select_rows} {_build_exists(table, names, names)}"
        yield (
            f"SELECT {ROW_INDEX_COLUMN} FROM (SELECT {ROW_INDEX_COLUMN}, row_number() OVER ("
            f"PARTITION BY {join_columns(SYNTAX, names)} ORDER BY {ROW_INDEX_COLUMN}) AS number "
            f"FROM {staging_table.name} AS s WHERE {_build_not_null(names)}) AS w WHERE number > 1"
        )
    for names, parent_table, parent_names in constraints["foreign_keys"]:
        if staged_names.issuperset(names):
            has_parent = _build_exists(parent_table, parent_names, names)
            yield f"{select_rows} {_build_not_null(names)} AND NOT {has_parent}"


def _build_not_null(names: Sequence[str]) -> str:
    return join_columns(SYNTAX, names, "s.{0} IS NOT NULL", " AND ")


def _build_exists(table: str, table_names: Sequence[str], staged_names: Sequence[str]) -> str:
    matches = " AND ".join(
        f"t.{SYNTAX.quote(table_name)} = s.{SYNTAX.quote(staged_name)}"
        for table_name, staged_name in zip(table_names, staged_names, strict=True)
    )
    return f"EXISTS (SELECT FROM {table} AS t WHERE {matches})"
