"""Parsing a cell range, and naming columns as Microsoft's Excel drivers do."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_RANGE = re.compile(
    r"(?is)(?:(?P<sheet>.*)[$!])?(?:(?P<left>[a-z]{1,3})(?P<top>[0-9]{0,7}):"
    r"(?P<right>[a-z]{1,3})(?P<bottom>[0-9]{0,7}))?"
)
_DRIVER_REPLACEMENTS = str.maketrans(".![]`\r\n", "#_()___")
_MAX_DRIVER_NAME_LENGTH = 64


class SheetRange(NamedTuple):
    """A zero-based range of cells. `bottom` and `right` are exclusive; None is unbounded."""

    sheet: str | None = None
    top: int = 0
    bottom: int | None = None
    left: int | None = None
    right: int | None = None


def parse_range(text: str) -> SheetRange:
    """Parse `text` like `A3:F20`, `Orders!A3:F` or `[Orders$A3:F]`; or `Orders$` or `Orders`."""
    text = text.strip().strip('[]`"').strip("'")
    match = _RANGE.fullmatch(text)
    if not match:
        return SheetRange(text)
    sheet = (match["sheet"] or "").strip("'") or None
    if not match["left"]:
        return SheetRange(sheet)
    return SheetRange(
        sheet,
        top=max(int(match["top"] or 1), 1) - 1,
        bottom=int(match["bottom"] or 0) or None,
        left=parse_column_letters(match["left"]) - 1,
        right=parse_column_letters(match["right"]),
    )


def parse_column_letters(letters: str) -> int:
    """Return the one-based number of the column `letters`: 27 for `AA`."""
    number = 0
    for letter in letters.upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    return number


def build_driver_names(header: Sequence[str | None], declared_names: Iterable[str]) -> list[str]:
    """Name each column by its `header` cell if that is in `declared_names`, or else as SSIS does.

    In SSIS, `F3` is the third column, a point becomes `#`, and a duplicate name gets a number.
    """
    declared = {name.strip().casefold() for name in declared_names}
    names: list[str] = []
    used: set[str] = set()
    for number, cell in enumerate(header, 1):
        base_name = (cell or "").strip()
        if base_name.casefold() not in declared:
            base_name = base_name.translate(_DRIVER_REPLACEMENTS)[:_MAX_DRIVER_NAME_LENGTH]
            base_name = base_name.strip() or f"F{number}"
        name = base_name
        suffix = 0
        while name.casefold() in used:
            suffix += 1
            name = f"{base_name}{suffix}"
        names.append(name)
        used.add(name.casefold())
    for name in declared - used:
        if match := re.fullmatch(r"f([1-9][0-9]{0,2})", name):
            number = int(match[1])
            names += (f"F{missing}" for missing in range(len(names) + 1, number + 1))
            if names[number - 1].casefold() not in declared:
                names[number - 1] = f"F{number}"
    return names
