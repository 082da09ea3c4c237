"""Source locations, and the containers with which format readers attach them to raw values."""

from typing import Any, NamedTuple


class SourceLocation(NamedTuple):
    """The file and the 1-based line of a definition, where they are known."""

    file: str | None = None
    line: int | None = None


class LocatedDict(dict[Any, Any]):
    """A dict with the location of its parent's key in `place`, and each key's line in `lines`."""

    __slots__ = ("lines", "place")

    def __init__(self, location: SourceLocation) -> None:
        self.place = location
        self.lines: dict[Any, int] = {}


class LocatedList(list[Any]):
    """A list with the location of its parent's key in `place`, and each item's line in `lines`."""

    __slots__ = ("lines", "place")

    def __init__(self, location: SourceLocation) -> None:
        self.place = location
        self.lines: dict[Any, int] = {}
