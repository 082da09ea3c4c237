"""The `Parser` interface, and the parsers of booleans, GUIDs and bytes."""

from abc import ABC, abstractmethod
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType
from packtrain_flow.conversion.arrow_types import to_arrow_type


class ParseError(ValueError):
    """A value cannot be parsed. The message is a predicate, which follows the quoted value."""


class Parser(ABC):
    """Converts text to the type `target`, in three stages from fastest to most general.

    1. `cast` converts canonical text with Arrow's cast.
    2. `normalize` rewrites common formats as canonical text, which is then cast.
    3. `parse` converts each remaining distinct value in Python.
    """

    canonical_pattern: str
    """Matches only text that Arrow's cast is guaranteed to convert exactly."""
    blank_is_null = True

    def __init__(self, target: DataType) -> None:
        self.target = target
        self.result_type = to_arrow_type(target)

    @property
    def accepts_canonical(self) -> bool:
        """False if the notation gives canonical text a different meaning."""
        return True

    def can_cast(self, text: pa.Array) -> bool:
        """Return True if `cast` either converts all of `text` correctly or raises."""
        return True

    def cast(self, text: pa.Array) -> pa.Array:
        """Convert `text` with Arrow's cast, or raise `ArrowInvalid`."""
        return text.cast(self.result_type)

    def normalize(self, text: pa.Array) -> pa.Array:
        """Rewrite common formats in `text` as canonical text. Other values may become NULL."""
        return pc.utf8_trim_whitespace(text)

    @abstractmethod
    def parse(self, raw_value: str, normalized: str | None) -> Any:
        """Convert `raw_value`, for which `normalize` returned `normalized`, or raise ValueError."""


class BooleanParser(Parser):
    """Parses true, false, yes, no, their initials, 1 and 0, in any case."""

    canonical_pattern = "true|false|True|False|TRUE|FALSE|0|1"

    def normalize(self, text: pa.Array) -> pa.Array:
        text = pc.ascii_lower(pc.utf8_trim_whitespace(text))
        text = pc.replace_substring_regex(text, "^(yes|y|t)$", "1")
        return pc.replace_substring_regex(text, "^(no|n|f)$", "0")

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        raise ParseError("is not a valid bool; expected true, false, yes, no, 1 or 0")


class GuidParser(Parser):
    """Parses a GUID, with or without braces, to lower-case text."""

    canonical_pattern = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

    def can_cast(self, text: pa.Array) -> bool:
        return False

    def normalize(self, text: pa.Array) -> pa.Array:
        return pc.ascii_lower(pc.utf8_trim(text, " {}"))

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        return str(UUID(raw_value))


class BytesParser(Parser):
    """Parses hexadecimal text, with an optional prefix."""

    canonical_pattern = ""

    def can_cast(self, text: pa.Array) -> bool:
        return False

    def parse(self, raw_value: str, normalized: str | None) -> Any:
        try:
            value = bytes.fromhex(raw_value.removeprefix("0x").removeprefix("\\x"))
        except ValueError:
            raise ParseError("is not hexadecimal, which the type bytes requires") from None
        if self.target.length is not None and len(value) > self.target.length:
            raise ParseError(f"is longer than {self.target.length} bytes")
        return value
