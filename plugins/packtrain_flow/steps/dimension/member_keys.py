"""Numbers the members of a dimension by their business keys."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.data.keys import KeyComparison
from packtrain_flow.steps.dimension.member_history import Versions
from packtrain_sql.arrow.scalars import to_int_scalar


def number_keys(keys: pa.RecordBatch) -> tuple[pa.Array, int]:
    """Number the distinct `keys` in order of appearance. Return each row's, and their count."""
    normalize_key = KeyComparison().normalize_key
    numbers, count = _number_values(normalize_key(keys.column(0)))
    for column in keys.columns[1:]:
        column_numbers, column_count = _number_values(normalize_key(column))
        pairs = pc.add(pc.multiply(numbers, to_int_scalar(column_count)), column_numbers)
        numbers, count = _number_values(pairs)
    return numbers, count


def _number_values(values: pa.Array) -> tuple[pa.Array, int]:
    encoded = values.dictionary_encode(null_encoding="encode")
    return encoded.indices.cast(pa.int64()), len(encoded.dictionary)


def match_members(
    input_rows: Versions, stored: Versions, key_names: Sequence[str]
) -> tuple[Versions, Versions]:
    """Return `input_rows`, and the `stored` versions of their keys, with member numbers.

    The numbers depend only on `input_rows`, which must not be empty.
    """
    keys = pa.concat_batches([rows.values.select(key_names) for rows in (input_rows, stored)])
    numbers, _ = number_keys(keys)
    input_members = numbers[: input_rows.row_count]
    stored = stored._replace(members=numbers[input_rows.row_count :])
    is_in_input = pc.less_equal(stored.members, pc.max(input_members))
    return input_rows._replace(members=input_members), stored.filter(is_in_input)


def replace_keys(rows: Versions, keys: pa.RecordBatch) -> Versions:
    """Return `rows` with the columns of `keys` in place of its own."""
    values = rows.values
    for field, column in zip(keys.schema, keys.columns, strict=True):
        values = values.set_column(values.schema.get_field_index(field.name), field, column)
    return rows._replace(values=values)
