"""Decoding external text, and truncating it without exposing a part of a secret."""

from bisect import bisect_left
from functools import partial
from typing import Annotated

from pydantic import AfterValidator

from packtrain import Context, TaskError

MAX_SECRET_LENGTH = 4000
"""The length of the longest secret that `find_split_offset` is guaranteed not to split."""


def _validate_encoding(name: str) -> str:
    try:
        "a".encode(name)  # unlike `codecs.lookup`, rejects non-text codecs such as base64
    except LookupError:
        raise ValueError(f"unknown encoding '{name}'") from None
    return name


type Encoding = Annotated[str, AfterValidator(_validate_encoding)]


def decode_text(content: bytes, encoding: str, source_name: str) -> str:
    """Decode `content` from `encoding`, without a byte-order mark. Errors name `source_name`."""
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError, LookupError:
        raise TaskError(f"{source_name} is not {encoding} text; name its 'encoding'") from None


def find_split_offset(ctx: Context, text: str, min_offset: int) -> int:
    """Return an offset in `text`, from `min_offset` on, that is not inside a secret of `ctx`.

    The parts of a split secret would not be masked.
    """
    start = max(min_offset - MAX_SECRET_LENGTH, 0)
    end = min_offset + MAX_SECRET_LENGTH
    # Advance to the end of each complete secret, until `min_offset` is passed.
    while start < min_offset and _contains_secret(ctx, text, start, end):
        offsets = range(start, end + 1)
        start = offsets[bisect_left(offsets, True, key=partial(_contains_secret, ctx, text, start))]
    return max(start, min_offset)


def _contains_secret(ctx: Context, text: str, start: int, end: int) -> bool:
    return ctx.is_secret(text[start:end])


def build_excerpt(ctx: Context, text: str, length: int = 500) -> str:
    """Return about `length` leading characters of `text` as one line, with no partial secret."""
    end = find_split_offset(ctx, text, length)
    line = " ".join(filter(None, text[:end].splitlines())).strip()
    if len(text) > end:
        return f"{line}..."
    return line
