"""The settings that control how numbers and dates are parsed and formatted."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from packtrain.model import Settings

_SUPPORTED_CODES = frozenset("aAbBdfHIjmMpSyYz")


def _validate_date_format(date_format: str) -> str:
    codes = re.findall("%(.?)", date_format.replace("%%", ""))
    has_duplicates = len(set(codes)) != len(codes)
    has_year = "Y" in codes or "y" in codes
    if has_duplicates or not has_year or not _SUPPORTED_CODES.issuperset(codes):
        raise ValueError("expected strftime codes with a year, like '%d/%m/%Y' or '%m/%d/%Y %H:%M'")
    return date_format


class Notation(Settings):
    """The text format of numbers and dates."""

    decimal_mark: Literal[".", ","] | None = None
    date_format: Annotated[str, AfterValidator(_validate_date_format)] | None = None
    lenient: bool | None = None
    """Convert as SSIS does, instead of rejecting each value that the conversion would change."""
