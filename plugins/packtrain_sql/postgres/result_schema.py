"""The schema of a query's result, and the query that reads it independently of the session."""

import json
from collections.abc import Awaitable, Callable, Sequence

import pyarrow as pa

from packtrain.contracts.database_session import QueryResult
from packtrain_sql.arrow.logical_types import is_placeholder, untag_placeholder
from packtrain_sql.postgres import catalog, type_mapping
from packtrain_sql.postgres.type_mapping import MAX_DECIMAL_PRECISION, ColumnType

_MIN_INTEGER_DIGITS = 19
_NON_FINITE_NUMBERS = ("NaN", "Infinity")

type RunCommand = Callable[..., Awaitable[QueryResult]]


async def describe_result(
    query: str,
    names: Sequence[str],
    type_ids: Sequence[int],
    modifiers: Sequence[int],
    *,
    run_command: RunCommand,
    run_query: RunCommand,
) -> tuple[pa.Schema, str]:
    """Return the schema of `query`, and the SQL whose text output has that schema's values.

    Its columns have `names`, `type_ids` and `modifiers`. `run_query` runs SQL that contains it.
    Call this in an attempt that is rolled back, since it can make the transaction read-only.
    """
    arrays = ("{" + ",".join(map(str, numbers)) + "}" for numbers in (type_ids, modifiers))
    result = await run_command(catalog.RESULT_TYPES, *arrays)
    column_types = [ColumnType(*json.loads(properties)) for (properties,) in result.values]
    fields = list(map(type_mapping.to_arrow_field, names, column_types, strict=True))
    aliases = [f"c{index}" for index in range(len(fields))]
    source = f"({query}\n) AS query ({', '.join(aliases)})"
    if any(map(is_placeholder, fields)):
        await run_command("SET LOCAL transaction_read_only = on")
        await _size_placeholders(fields, aliases, source, run_query)
    expressions = list(map(type_mapping.build_read_expression, aliases, column_types, strict=True))
    if expressions == aliases:
        return pa.schema(fields), query
    return pa.schema(fields), f"SELECT {', '.join(expressions)} FROM {source}"


async def _size_placeholders(
    fields: list[pa.Field], aliases: Sequence[str], source: str, run_query: RunCommand
) -> None:
    """Replace each unsized number in `fields` by the type that fits its values in `source`."""
    indices = [index for index, field in enumerate(fields) if is_placeholder(field)]
    aggregates = ", ".join(
        f"trunc(max(abs({aliases[index]})))::text, max(scale({aliases[index]}))"
        for index in indices
    )
    (row,) = (await run_query(f"SELECT {aggregates} FROM {source}")).values
    for index, max_integer, scale in zip(indices, row[::2], row[1::2], strict=True):
        if max_integer is not None:
            sized_type = _get_number_type(max_integer, scale)
            fields[index] = untag_placeholder(fields[index].with_type(sized_type))


def _get_number_type(max_integer: str, scale: int) -> pa.DataType:
    """Return the type for numbers of up to `scale` decimals, the largest being `max_integer`."""
    if max_integer in _NON_FINITE_NUMBERS or len(max_integer) + scale > MAX_DECIMAL_PRECISION:
        return pa.string()
    precision = max(len(max_integer), _MIN_INTEGER_DIGITS) + scale
    return pa.decimal128(min(precision, MAX_DECIMAL_PRECISION), scale)
