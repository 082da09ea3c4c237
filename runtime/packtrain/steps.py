"""A typed class for each built-in step of a flow: `Read(file="a.csv")` is `{"read": {...}}`.

The keywords are the step's settings, and the options of all steps, such as `input` and `on_error`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

if TYPE_CHECKING:
    from packtrain.model import keywords

OPTION_KEYS = frozenset({"description", "error_codes", "input", "on_error", "on_truncation"})


class Step(dict[str, Any]):
    """A step with the keywords `keys`, whose type key is the name of its class.

    `whole_value` is given for a step whose settings are one mapping or list.
    """

    def __init__(self, keys: Mapping[str, Any], whole_value: Any = None) -> None:
        super().__init__({key: value for key, value in keys.items() if key in OPTION_KEYS})
        settings = {key: value for key, value in keys.items() if key not in OPTION_KEYS}
        if whole_value is not None and settings:
            raise TypeError(f"{type(self).__name__} takes no keyword '{min(settings)}'")
        self[type(self).__name__.lower()] = settings if whole_value is None else whole_value


class Aggregate(Step):
    """Groups rows, and computes measures."""

    def __init__(self, **keys: Unpack[keywords.AggregateStepOptions]) -> None:
        super().__init__(keys)


class Changes(Step):
    """Routes rows by how they differ from a table."""

    def __init__(self, **keys: Unpack[keywords.ChangesStepOptions]) -> None:
        super().__init__(keys)


class Convert(Step):
    """Converts `columns` to other types."""

    def __init__(
        self, columns: keywords.ConvertStepValue, **options: Unpack[keywords.StepOptions]
    ) -> None:
        super().__init__(options, columns)


class Count(Step):
    """Counts rows into a variable."""

    def __init__(self, **keys: Unpack[keywords.CountStepOptions]) -> None:
        super().__init__(keys)


class Derive(Step):
    """Adds or replaces `columns`, which are expressions."""

    def __init__(
        self, columns: keywords.DeriveStepValue, **options: Unpack[keywords.StepOptions]
    ) -> None:
        super().__init__(options, columns)


class Dimension(Step):
    """Loads a slowly changing dimension."""

    def __init__(self, **keys: Unpack[keywords.DimensionStepOptions]) -> None:
        super().__init__(keys)


class Filter(Step):
    """Keeps the rows that satisfy a condition."""

    def __init__(self, **keys: Unpack[keywords.FilterStepOptions]) -> None:
        super().__init__(keys)


class Join(Step):
    """Joins its input with another."""

    def __init__(self, **keys: Unpack[keywords.JoinStepOptions]) -> None:
        super().__init__(keys)


class Lookup(Step):
    """Adds columns from a reference table."""

    def __init__(self, **keys: Unpack[keywords.LookupStepOptions]) -> None:
        super().__init__(keys)


class Merge(Step):
    """Merges sorted inputs."""

    def __init__(self, **keys: Unpack[keywords.MergeStepOptions]) -> None:
        super().__init__(keys)


class Pivot(Step):
    """Turns rows into columns."""

    def __init__(self, **keys: Unpack[keywords.PivotStepOptions]) -> None:
        super().__init__(keys)


class Python(Step):
    """Passes batches through a function."""

    def __init__(self, **keys: Unpack[keywords.PythonStepOptions]) -> None:
        super().__init__(keys)


class Read(Step):
    """Reads a file, a table, a query, a variable, a function or literal rows."""

    def __init__(self, **keys: Unpack[keywords.ReadStepOptions]) -> None:
        super().__init__(keys)


class Select(Step):
    """Keeps, orders and renames `columns`."""

    def __init__(
        self, columns: keywords.SelectStepValue, **options: Unpack[keywords.StepOptions]
    ) -> None:
        super().__init__(options, columns)


class Sort(Step):
    """Sorts rows."""

    def __init__(self, **keys: Unpack[keywords.SortStepOptions]) -> None:
        super().__init__(keys)


class Split(Step):
    """Routes each row to the first of `cases` that it satisfies."""

    def __init__(
        self, cases: keywords.SplitStepValue, **options: Unpack[keywords.StepOptions]
    ) -> None:
        super().__init__(options, cases)


class Sql(Step):
    """Runs a statement for each row."""

    def __init__(self, **keys: Unpack[keywords.SqlStepOptions]) -> None:
        super().__init__(keys)


class Union(Step):
    """Combines the rows of several inputs."""

    def __init__(self, **keys: Unpack[keywords.UnionStepOptions]) -> None:
        super().__init__(keys)


class Unpivot(Step):
    """Turns columns into rows."""

    def __init__(self, **keys: Unpack[keywords.UnpivotStepOptions]) -> None:
        super().__init__(keys)


class Write(Step):
    """Writes to a file, a table or a variable."""

    def __init__(self, **keys: Unpack[keywords.WriteStepOptions]) -> None:
        super().__init__(keys)
