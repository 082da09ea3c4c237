"""The `Writer` interface of all file formats."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import pyarrow as pa

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import find_first_true, nullify_unless, quote_value
from packtrain_flow.files.settings import WriteFile


class UnwritableError(TaskError):
    """The file's format cannot represent some values of `column`. The writer remains usable.

    `reasons` has a message or NULL for each row that was attempted, starting at row
    `Writer.row_count`. None of those rows has been written.
    """

    def __init__(self, message: str, column: str, reasons: pa.Array) -> None:
        super().__init__(message)
        self.column = column
        self.reasons = reasons

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.column, self.reasons)


class Writer(ABC):
    """Writes batches of `schema` to a staged file, which a commit moves or appends to `target`."""

    header_size: int = 0
    """The number of leading bytes of the staged file that an append to a non-empty file omits."""
    merge_function: str | None = None
    """If an append rewrites the target, the name of the function that merges the staged file."""

    def __init__(self, target: Path, schema: pa.Schema, settings: WriteFile) -> None:
        self.target = target
        self.schema = schema
        self.settings = settings
        self.row_count = 0
        self._is_interrupted = False

    @abstractmethod
    def open(self, staged_path: Path) -> None:
        """Create the file at `staged_path`, and write any header."""

    @abstractmethod
    def write(self, batch: pa.RecordBatch) -> None:
        """Write `batch`. Raise `UnwritableError` for a value that the format cannot represent."""

    @abstractmethod
    def finish(self) -> None:
        """Complete and close the file."""

    @abstractmethod
    def close(self) -> None:
        """Release all resources. This is idempotent, and valid in any state."""

    def interrupt(self) -> None:
        """Make a `write` or `finish` that is running in another thread raise soon."""
        self._is_interrupted = True

    def _raise_if_interrupted(self) -> None:
        if self._is_interrupted:
            raise TaskError(f"writing {self.target} was interrupted")

    def _reject_values(
        self, column: str, text: pa.Array, is_invalid: pa.Array, reason: str
    ) -> None:
        """Raise `UnwritableError` with `reason` if `is_invalid` selects any value of `text`."""
        index = find_first_true(is_invalid)
        if index is None:
            return
        values = nullify_unless(text, is_invalid).to_pylist()
        reasons = [None if value is None else f"{quote_value(value)} {reason}" for value in values]
        message = (
            f"{self.target}, row {self.row_count + index + 1}, column '{column}': {reasons[index]}"
        )
        raise UnwritableError(message, column, pa.array(reasons, pa.string()))

    def _build_append_error(self, reason: str) -> TaskError:
        return TaskError(f"cannot append to {self.target}: {reason}")
