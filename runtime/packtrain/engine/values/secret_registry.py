"""Registration of a run's sensitive values, so that they are masked in its output."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from packtrain.contracts.urls import find_raw_passwords
from packtrain.engine.values.secret_masker import Masker, SubstringIndex

PASSWORD_BEARING_SETTINGS = ("url", "connection_string", "proxy")
"""Settings of a connection of which only a part is secret."""

# Masking the "8" of LEN(@password) would mask every 8 and protect nothing.
_MIN_DERIVED_LENGTH = 4
# An unescaped password may contain any character, so a line's first URL may extend to its end.
_URL_TO_LINE_END = r"://[^/\n]*:.*"
_DELIMITED_URL = r"""://[^\s"']+"""
_QUERY_PASSWORD = r"(?i)(?:password|pwd|secret|token)=(\{.*?\}(?!\})|[^&;]+)"
_CONNECTION_STRING_PASSWORD = (
    r"(?i)(?:^|[;\"'])[\w :]{0,40}(?:password|pwd|secret|token)\s*=\s*"
    r"""(\{(?:[^}]|\}\})*+\}|"(?:[^"]|"")*+"|'(?:[^']|'')*+'|[^;]+)"""
)


type SecretObserver = Callable[[Collection[str], str], object]
"""Takes the arguments of `Masker.add_secrets`."""

_observer: ContextVar[SecretObserver | None] = ContextVar("secret_observer", default=None)


@contextmanager
def observe_secrets(observer: SecretObserver) -> Iterator[None]:
    """Pass `observer` each secret of the runs created in this block, before a task can use it."""
    with _observer.set(observer):
        yield


class SecretRegistry:
    """The secrets of one run, each in its raw, quoted and escaped encodings."""

    def __init__(self) -> None:
        self._index = SubstringIndex()
        self._masker = Masker()
        self._observer = _observer.get()

    def add(self, value: Any, *, derived: bool = False, public_parts: Any = ()) -> None:
        """Register the scalars in `value`, except for fragments that occur in `public_parts`.

        If `derived` is true, `value` was computed from a secret, and strings shorter than
        `_MIN_DERIVED_LENGTH` are ignored.
        """
        min_length = _MIN_DERIVED_LENGTH if derived else 1
        for text in _iterate_strings(value):
            if len(text) < min_length or text in self._index:
                continue
            encodings = _get_encodings(text)
            self._add_to_masker(encodings, "\n".join(_iterate_strings(public_parts)))
            for encoding in encodings:
                self._index.add(encoding)

    def mask_values(self, values: Iterable[str]) -> None:
        """Mask `values` in text, without making the variables that contain one sensitive."""
        long_values = (value for value in values if len(value) >= _MIN_DERIVED_LENGTH)
        encodings = {encoding for value in long_values for encoding in _get_encodings(value)}
        if encodings:
            self._add_to_masker(encodings, "")

    def _add_to_masker(self, encodings: Collection[str], public_text: str) -> None:
        self._masker.add_secrets(encodings, public_text)
        if self._observer:
            self._observer(encodings, public_text)

    def add_from_url(self, text: str) -> None:
        """Register the passwords of the URLs or the connection string in `text`."""
        for url in {*re.findall(_URL_TO_LINE_END, text), *re.findall(_DELIMITED_URL, text)}:
            passwords = find_raw_passwords(url)
            self.add([passwords[:1], list(map(unquote, passwords[:1]))])
            for alternative in passwords[1:]:
                # From its first "@" on, a longer candidate is probably the host and the database.
                address = alternative.partition("@")[2]
                self.add([alternative, unquote(alternative)], public_parts=address)
        for password in re.findall(_QUERY_PASSWORD, text):
            self.add([password, unquote(password)])
        self._add_from_connection_string(text)

    def add_from_connection(self, settings: Mapping[str, Any]) -> None:
        """Register the passwords in those connection `settings` that are already strings."""
        for name in PASSWORD_BEARING_SETTINGS:
            text = settings.get(name)
            if isinstance(text, str):
                self.add_from_url(text)

    def _add_from_connection_string(self, text: str) -> None:
        for raw_password in map(str.strip, re.findall(_CONNECTION_STRING_PASSWORD, text)):
            if raw_password[:1] + raw_password[-1:] in ("{}", '""', "''"):
                password = raw_password[1:-1].replace(raw_password[-1] * 2, raw_password[-1])
                self.add(raw_password[1:-1])
            else:
                password = raw_password
            self.add([password, password.replace("}", "}}")])  # also as escaped for a driver

    def occurs_in(self, value: Any) -> bool:
        """Return whether `value` contains a secret, or a long fragment of one."""
        if not self._index:
            return False
        return any(
            any(self._index.find_spans(text)) or self._masker.has_token_fragment(text)
            for text in _iterate_strings(value, include_keys=True)
        )

    def mask(self, text: str) -> str:
        """Return `text` with each registered secret masked."""
        return self._masker.mask(text)

    def mask_all(self, value: Any) -> Any:
        """Return the JSON `value` with its keys, strings and numbers masked."""
        if isinstance(value, dict):
            return {self.mask(key): self.mask_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.mask_all, value))
        if not self._masker or value is None or isinstance(value, bool):
            return value
        masked = self.mask(str(value))
        if masked == str(value):
            return value
        return masked


def _iterate_strings(value: Any, *, include_keys: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple | frozenset):
        if isinstance(value, Mapping):
            value = value.items() if include_keys else value.values()
        for item in value:
            yield from _iterate_strings(item, include_keys=include_keys)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _get_encodings(text: str) -> set[str]:
    raw = text.encode(errors="replace")
    quoted = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    escaped = {repr(text)[1:-1], repr(raw)[2:-1], json.dumps(text)[1:-1], text.replace("'", "''")}
    # Programs' output is logged line by line.
    lines = {line for line in text.splitlines() if len(line.strip()) >= _MIN_DERIVED_LENGTH}
    return {text} | quoted | escaped | lines
