"""The `on_error` and `on_truncation` settings, which select what happens to a row that fails."""

from typing import Literal, NamedTuple

from packtrain.expressions import DataType
from packtrain.model import Settings

type Disposition = Literal["fail", "redirect", "ignore"]
type OnTruncation = Literal["fail", "redirect", "cut"]


class ErrorPolicy(NamedTuple):
    """The effective dispositions of one column or case, with its step's defaults applied."""

    on_error: Disposition
    on_truncation: Disposition | OnTruncation

    @property
    def truncates(self) -> bool:
        """True if a value that is too long is truncated, and is not an error."""
        return self.on_truncation == "cut"

    def get_conversion_disposition(self, target: DataType) -> Disposition | OnTruncation:
        """Return the disposition of a failed conversion to `target`."""
        if can_only_truncate(target):
            return self.on_truncation
        return self.on_error


def can_only_truncate(target: DataType) -> bool:
    """Return True if a failed conversion to `target` counts as a truncation."""
    return target.length is not None


class DispositionOverrides(Settings):
    """The dispositions of one column or case, which override those of its step."""

    on_error: Disposition | None = None
    on_truncation: OnTruncation | None = None

    def resolve_policy(
        self, on_error: Disposition = "fail", on_truncation: OnTruncation | None = None
    ) -> ErrorPolicy:
        """Apply the step's `on_error` and `on_truncation` as defaults.

        If neither level sets `on_truncation`, it follows `on_error`.
        """
        on_error = self.on_error or on_error
        return ErrorPolicy(on_error, self.on_truncation or on_truncation or on_error)
