"""Masking of secrets, and of their fragments, in text."""

import re
from collections.abc import Iterable, Iterator

from packtrain.model.values.secret import MASK

type Span = tuple[int, int]

MIN_FRAGMENT_LENGTH = 8
_MIN_AFFIX_LENGTH = 4
_PREFIX_LENGTH = 6
# Above this count, one pass over the text is faster than one search for each prefix.
_MAX_SEARCHED_PREFIXES = 64
# A longer secret is indexed by adjacent windows instead of overlapping ones, to limit memory.
_MAX_FULLY_INDEXED_LENGTH = 16_384
# Masking the word "password" because the secret is "password123" would disclose the secret.
_SHORT_WORD = re.compile(r"[\W_]?[^\W\d_]{1,11}[\W_]?")
_MIN_TOKEN_LENGTH = 20
_TOKEN = re.compile(rf"[\w+=-]{{{_MIN_TOKEN_LENGTH},}}")
_ELLIPSES = ("...", "…")
_TRUNCATION_POINT = re.compile(r"\.{3,}|…|[\r\n]+|\A|\Z")


class SubstringIndex:
    """Finds exact occurrences of many strings. Another thread may add one during a search."""

    def __init__(self) -> None:
        self._strings: set[str] = set()
        self._lengths_by_prefix: dict[str, set[int]] = {}
        self._prefix_lengths: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._strings)

    def __contains__(self, string: str) -> bool:
        return string in self._strings

    def add(self, string: str) -> None:
        """Include `string` in later searches."""
        prefix = string[:_PREFIX_LENGTH]
        self._strings.add(string)
        self._prefix_lengths.add(len(prefix))
        self._lengths_by_prefix.setdefault(prefix, set()).add(len(string))

    def find_spans(self, text: str) -> Iterator[Span]:
        """Yield the start and end offsets of each occurrence in `text`. Spans may overlap."""
        for start, prefix in self._find_prefixes(text):
            for length in [*self._lengths_by_prefix[prefix]]:
                if start + length <= len(text) and text[start : start + length] in self._strings:
                    yield start, start + length

    def _find_prefixes(self, text: str) -> Iterator[tuple[int, str]]:
        if len(self._lengths_by_prefix) > _MAX_SEARCHED_PREFIXES:
            for length in [*self._prefix_lengths]:
                for start in range(len(text) - length + 1):
                    prefix = text[start : start + length]
                    if prefix in self._lengths_by_prefix:
                        yield start, prefix
            return
        for prefix in [*self._lengths_by_prefix]:
            start = text.find(prefix)
            while start >= 0:
                yield start, prefix
                start = text.find(prefix, start + 1)


class Masker:
    """Masks secrets even after other code has truncated, wrapped or case-folded them.

    It masks each complete secret, each fragment of `MIN_FRAGMENT_LENGTH` characters or more, and
    the start or end of a long secret that is next to an ellipsis or a line break.
    """

    def __init__(self) -> None:
        self._secrets = SubstringIndex()
        self._windows: set[str] = set()
        self._prefixes: set[str] = set()
        self._suffixes: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def add_secrets(self, secrets: Iterable[str], public_text: str = "") -> None:
        """Mask `secrets`, and those of their fragments that do not occur in `public_text`."""
        public_text = _fold_case(public_text)
        public_windows = set(_get_windows(public_text))
        for secret in secrets:
            self._secrets.add(secret)
            folded = _fold_case(secret)
            step = 1 if len(folded) <= _MAX_FULLY_INDEXED_LENGTH else MIN_FRAGMENT_LENGTH
            self._windows.update(set(_get_windows(folded, step)) - public_windows)
            if len(folded) < MIN_FRAGMENT_LENGTH:
                continue
            for length in range(_MIN_AFFIX_LENGTH, MIN_FRAGMENT_LENGTH):
                if folded[:length] not in public_text:
                    self._prefixes.add(folded[:length])
                if folded[-length:] not in public_text:
                    self._suffixes.add(folded[-length:])

    def mask(self, text: str) -> str:
        """Return `text` with each secret and fragment replaced by `MASK`."""
        if not self._secrets:
            return text
        spans = list(self._secrets.find_spans(text))
        if self._windows:
            folded = _fold_case(text)
            spans += self._find_fragments(folded)
            spans += self._find_affixes(folded)
        parts: list[str] = []
        offset = 0
        for start, end in _merge_spans(spans):
            parts.append(text[offset:start])
            parts.append(MASK)
            offset = end
        return "".join([*parts, text[offset:]])

    def has_token_fragment(self, text: str) -> bool:
        """Return whether `text` has `_MIN_TOKEN_LENGTH` consecutive token characters of a secret.

        Shorter fragments, and those with separators, are often a shared host name or directory.
        """
        step = _MIN_TOKEN_LENGTH - MIN_FRAGMENT_LENGTH
        for token in map(_fold_case, _TOKEN.findall(text)):
            if self._windows.isdisjoint(_get_windows(token, step)):
                continue
            if any(end - start >= _MIN_TOKEN_LENGTH for start, end in self._find_fragments(token)):
                return True
        return False

    def _find_fragments(self, text: str) -> Iterator[Span]:
        windows = self._windows
        matches = [
            (start, start + MIN_FRAGMENT_LENGTH)
            for start in range(len(text) - MIN_FRAGMENT_LENGTH + 1)
            if text[start : start + MIN_FRAGMENT_LENGTH] in windows
        ]
        for start, end in _merge_spans(matches):
            is_truncated = text.startswith(_ELLIPSES, end) or text.endswith(_ELLIPSES, 0, start)
            if is_truncated or not _SHORT_WORD.fullmatch(text, start, end):
                yield start, end

    def _find_affixes(self, text: str) -> Iterator[Span]:
        for point in _TRUNCATION_POINT.finditer(text):
            is_ellipsis = point[0].startswith((".", "…"))
            for length in range(_MIN_AFFIX_LENGTH, MIN_FRAGMENT_LENGTH):
                before = max(point.start() - length, 0), point.start()
                after = point.end(), min(point.end() + length, len(text))
                for (start, end), affixes in ((before, self._prefixes), (after, self._suffixes)):
                    if text[start:end] not in affixes:
                        continue
                    if is_ellipsis or not _SHORT_WORD.fullmatch(text, start, end):
                        yield start, end


def _fold_case(text: str) -> str:
    """Return `text` in lower case at the same length. Only U+0130 would become two characters."""
    return text.replace("\u0130", "i").lower()


def _get_windows(text: str, step: int = 1) -> Iterator[str]:
    for start in range(0, len(text) - MIN_FRAGMENT_LENGTH + 1, step):
        yield text[start : start + MIN_FRAGMENT_LENGTH]


def _merge_spans(spans: list[Span]) -> list[Span]:
    """Merge the `spans` that overlap or touch."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
