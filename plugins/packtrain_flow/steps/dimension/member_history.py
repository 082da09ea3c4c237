"""Computes how input rows change the history of the members of a slowly changing dimension."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import FALSE
from packtrain_flow.data.keys import are_equal
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar


class Versions(NamedTuple):
    """Rows that apply to a member from a time: stored versions, new versions or input rows."""

    members: pa.Array
    """The number of each row's member, as int64. It is NULL until the keys are numbered."""
    starts: pa.Array
    ends: pa.Array
    """NULL for an open version, and for an input row."""
    values: pa.RecordBatch
    """The key, type 1 and type 2 columns."""

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Return the rows of `chunks`, which must not be empty."""
        members, starts, ends, values = zip(*chunks, strict=True)
        return cls(
            pa.concat_arrays(members),
            pa.concat_arrays(starts),
            pa.concat_arrays(ends),
            pa.concat_batches(values),
        )

    @property
    def row_count(self) -> int:
        return len(self.members)

    def take(self, indices: pa.Array) -> Self:
        return type(self)(*(part.take(indices) for part in self))

    def filter(self, mask: pa.Array) -> Self:
        return type(self)(*(part.filter(mask) for part in self))

    def get_sort_indices(self) -> pa.Array:
        """Return the indices that order the rows by member and start. The sort is stable."""
        return _get_sort_indices(self.members, self.starts)


class HistoryChanges(NamedTuple):
    """The writes for a dimension, to be applied in field order. Each is sorted by member."""

    type1_updates: Versions
    """The type 1 values for all stored versions of a member."""
    corrections: Versions
    """The type 2 values for a stored open version, from a row that is effective at its start."""
    expiries: Versions
    """A member's first new version, at whose start its stored open version ends."""
    new_versions: Versions

    def find_members(self) -> pa.Array:
        """Return the distinct members that have a change, in order."""
        return pa.concat_arrays([rows.members for rows in self]).unique().sort()


class HistoryComparer:
    """Compares input rows with the `stored` versions of members below `member_count`."""

    def __init__(
        self,
        stored: Versions,
        member_count: int,
        type1_names: Sequence[str],
        type2_names: Sequence[str],
    ) -> None:
        self._stored = stored
        self._member_count = member_count
        self._type1_names = type1_names
        self._type2_names = type2_names
        self._history = stored.take(stored.get_sort_indices())
        self._latest_indices = find_last_indices(self._history.members, member_count)

    def count_new_members(self, members: pa.Array) -> int:
        """Return how many of the distinct `members` have no stored version."""
        return int(self._latest_indices.take(members).null_count)

    def compare(self, input_rows: Versions) -> tuple[HistoryChanges, pa.Array]:
        """Return the changes for `input_rows`, and the indices of those that contradict history.

        This is idempotent: once the changes are stored, the same rows yield none.
        """
        input_indices = input_rows.get_sort_indices()
        members = input_rows.members.take(input_indices)
        starts = input_rows.starts.take(input_indices)
        # Only the last row for each time is used, or a second load would apply the others again.
        is_superseded = pc.and_(_equals_next(members), _equals_next(starts))
        is_used = pc.invert(is_superseded)
        rows = input_rows.take(input_indices.filter(is_used))
        latest_indices = self._latest_indices.take(rows.members)
        is_late = pc.or_(
            _is_true(pc.less(rows.starts, self._history.starts.take(latest_indices))),
            _is_true(pc.less(rows.starts, self._history.ends.take(latest_indices))),
        )
        if not is_late.true_count:
            return self._compute_changes(rows), input_indices[:0]
        contradictions = self._find_contradictions(rows.filter(is_late))
        is_conflict = pc.replace_with_mask(is_late, is_late, contradictions)
        # A superseded row has the same result as the row that is used for its time.
        used_counts = is_used.cast(pa.int64())
        row_indices = pc.subtract(pc.cumulative_sum(used_counts), used_counts)
        conflict_indices = input_indices.filter(is_conflict.take(row_indices))
        return self._compute_changes(rows.filter(pc.invert(is_late))), conflict_indices

    def _find_contradictions(self, late_rows: Versions) -> pa.Array:
        """Return a mask of the sorted `late_rows` that differ from the version at their time.

        That is the last version that starts at or before the time, or else the first version.
        """
        history = self._history
        merged_order = _get_sort_indices(
            pa.concat_arrays([history.members, late_rows.members]),
            pa.concat_arrays([history.starts, late_rows.starts]),
        )
        is_late_row = pc.greater_equal(merged_order, to_int_scalar(history.row_count))
        preceding_version_counts = pc.subtract(
            pc.indices_nonzero(is_late_row).cast(pa.int64()), pa.arange(0, late_rows.row_count)
        )
        first_indices = find_first_indices(history.members, self._member_count)
        version_indices = pc.max_element_wise(
            pc.subtract(preceding_version_counts, to_int_scalar(1)),
            first_indices.take(late_rows.members),
        )
        return _find_differences(late_rows, history, version_indices, self._type2_names)

    def _compute_changes(self, rows: Versions) -> HistoryChanges:
        """`rows` are sorted, have distinct times for a member, and follow its stored history."""
        is_last = pc.invert(_equals_next(rows.members))
        is_first = pc.invert(_equals_previous(rows.members))
        latest_indices = self._latest_indices.take(rows.members)
        has_open_version = pc.and_(
            latest_indices.is_valid(), self._history.ends.take(latest_indices).is_null()
        )
        differs_from_latest = _find_differences(
            rows, self._history, latest_indices, self._type2_names
        )
        previous_indices = _shift_forward(pa.arange(0, rows.row_count))
        is_change = pc.if_else(
            is_first,
            pc.or_(pc.invert(has_open_version), differs_from_latest),
            _find_differences(rows, rows, previous_indices, self._type2_names),
        )
        is_at_start = _is_true(pc.equal(rows.starts, self._history.starts.take(latest_indices)))
        is_correction = pc.and_(is_change, pc.and_(has_open_version, is_at_start))
        is_new_version = pc.and_not(is_change, is_correction)
        new_versions = self._build_versions(rows, is_new_version)
        is_expiry = pc.and_not(
            has_open_version.filter(is_new_version), _equals_previous(new_versions.members)
        )
        return HistoryChanges(
            self._find_type1_updates(rows.filter(is_last)),
            rows.filter(is_correction),
            new_versions.filter(is_expiry),
            new_versions,
        )

    def _build_versions(self, rows: Versions, is_new_version: pa.Array) -> Versions:
        """Each version ends at the next, and has the type 1 values of its member's last row."""
        versions = rows.filter(is_new_version)
        ends = pc.if_else(
            _equals_next(versions.members),
            _shift_backward(versions.starts),
            make_null_scalar(versions.starts.type),
        )
        last_indices = find_last_indices(rows.members, self._member_count).take(versions.members)
        values = versions.values
        for name in self._type1_names:
            index = values.schema.get_field_index(name)
            values = values.set_column(index, name, rows.values[name].take(last_indices))
        return Versions(versions.members, versions.starts, ends, values)

    def _find_type1_updates(self, last_rows: Versions) -> Versions:
        """Compare `last_rows` with their members' last open version, or else the first stored."""
        stored = self._stored
        open_members = pc.if_else(
            stored.ends.is_null(), stored.members, make_null_scalar(pa.int64())
        )
        stored_indices = pc.coalesce(
            find_last_indices(open_members, self._member_count),
            find_first_indices(stored.members, self._member_count),
        ).take(last_rows.members)
        differs = _find_differences(last_rows, stored, stored_indices, self._type1_names)
        return last_rows.filter(pc.and_(stored_indices.is_valid(), differs))


def find_last_indices(numbers: pa.Array, count: int) -> pa.Array:
    """Return the index of the last occurrence in `numbers` of each of `range(count)`, or NULL."""
    return pc.inverse_permutation(numbers, max_index=count - 1)


def find_first_indices(numbers: pa.Array, count: int) -> pa.Array:
    """Return the index of the first occurrence in `numbers` of each of `range(count)`, or NULL."""
    reversed_indices = pa.arange(len(numbers) - 1, -1, -1)
    return reversed_indices.take(find_last_indices(numbers.take(reversed_indices), count))


def _get_sort_indices(members: pa.Array, starts: pa.Array) -> pa.Array:
    sort_keys = pa.record_batch({"member": members, "start": starts})
    indices = pc.sort_indices(sort_keys, [("member", "ascending"), ("start", "ascending")])
    return indices.cast(pa.int64())


def _find_differences(
    rows: Versions, others: Versions, other_indices: pa.Array, names: Sequence[str]
) -> pa.Array:
    """Return a mask of the `rows` that differ in `names` from `others` at `other_indices`."""
    differs = pa.repeat(FALSE, rows.row_count)
    for name in names:
        is_equal = are_equal(rows.values[name], others.values[name].take(other_indices))
        differs = pc.or_(differs, pc.invert(is_equal))
    return differs


def _is_true(mask: pa.Array) -> pa.Array:
    return mask.fill_null(FALSE)


def _shift_forward(values: pa.Array) -> pa.Array:
    return pa.concat_arrays([pa.nulls(1, values.type), values])[:-1]


def _shift_backward(values: pa.Array) -> pa.Array:
    return pa.concat_arrays([values, pa.nulls(1, values.type)])[1:]


def _equals_previous(values: pa.Array) -> pa.Array:
    return _is_true(pc.equal(values, _shift_forward(values)))


def _equals_next(values: pa.Array) -> pa.Array:
    return _is_true(pc.equal(values, _shift_backward(values)))
