"""Selects the events that a subscription receives."""

import fnmatch
import re
from collections.abc import Iterable

from packtrain.engine.ledger.record import get_static_path
from packtrain.errors import RefusedError, format_unknown_name
from packtrain.events import Bookkeeping, Event
from packtrain.state.journal.event_codec import CLASSES_BY_NAME

_PUBLIC_CLASSES_BY_NAME = frozendict(
    {name: cls for name, cls in CLASSES_BY_NAME.items() if not issubclass(cls, Bookkeeping)}
)


def get_event_class(name: str) -> type[Event]:
    """Return the public event class whose `event` is `name`, or raise RefusedError."""
    if name not in _PUBLIC_CLASSES_BY_NAME:
        raise RefusedError(format_unknown_name("event", name, _PUBLIC_CLASSES_BY_NAME))
    return _PUBLIC_CLASSES_BY_NAME[name]


class EventFilter:
    """Matches instances of `event_classes`, by default all, whose path matches `path_pattern`.

    In the pattern, `*` matches any text and `?` one character. Brackets are literal, and a path
    also matches without its pass indexes.
    """

    def __init__(self, event_classes: Iterable[type[Event]], path_pattern: str | None) -> None:
        classes = tuple(event_classes) or (Event,)
        for cls in classes:
            if cls is not Event and cls not in _PUBLIC_CLASSES_BY_NAME.values():
                raise TypeError(f"expected a public class of packtrain.events, not {cls!r}")
        self.event_names = frozenset(
            name for name, cls in _PUBLIC_CLASSES_BY_NAME.items() if issubclass(cls, classes)
        )
        self._path_regex = None
        if path_pattern is not None:
            self._path_regex = re.compile(fnmatch.translate(path_pattern.replace("[", "[[]")))

    def matches_event(self, event: Event) -> bool:
        """Return True if `event` has one of the classes and a matching path."""
        if event.event not in self.event_names:
            return False
        regex = self._path_regex
        if regex is None:
            return True
        return bool(regex.match(event.path) or regex.match(get_static_path(event.path)))
