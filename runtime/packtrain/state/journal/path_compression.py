"""Stores the prefix of a long task path once per run.

Without this, the journal of a recursive package grows with the square of its depth. A journal row
contains a placeholder for the prefix, the table `stems` maps placeholders to prefixes, and the
view `unabridged` expands them.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2s
from typing import Any

from packtrain.state.database import StateDatabase

MAX_UNCOMPRESSED_LENGTH = 256
_PREFIX_UNIT = 128
"""A prefix's length is a multiple of this, so that neighbouring tasks share one prefix."""

_PLACEHOLDER_START = "…"  # the JSON is ASCII, so this cannot occur in it otherwise
_EVENTS_READ_BY_TRIGGERS = ("run_queued", "run_started", "run_finished", "wait_started")
_INSERT_PREFIXES = (
    "INSERT OR IGNORE INTO stems SELECT json_extract(value, '$[0]'), "
    "json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?)"
)


async def compress_paths(
    database: StateDatabase, rows: Sequence[Mapping[str, Any]], encode_json: Callable[[Any], str]
) -> str:
    """Store the path prefixes of `rows`, and return `rows` as a JSON array with placeholders."""
    prefix_rows: set[tuple[str, str, str]] = set()
    row_texts = []
    for row in rows:
        row_text = encode_json(row)
        for prefix in sorted(_find_prefixes(row), key=len, reverse=True):
            escaped_prefix = encode_json(prefix)[1:-1]
            digest = blake2s(escaped_prefix.encode(), digest_size=8).hexdigest()
            placeholder = _PLACEHOLDER_START + digest
            prefix_rows.add((row["run"], placeholder, escaped_prefix))
            row_text = row_text.replace(f'"{escaped_prefix}', f'"{placeholder}')
        row_texts.append(row_text)
    await database.execute(_INSERT_PREFIXES, (json.dumps(list(prefix_rows)),))
    return f"[{','.join(row_texts)}]"


def _find_prefixes(row: Mapping[str, Any]) -> set[str]:
    if row["event"] in _EVENTS_READ_BY_TRIGGERS:
        return set()
    paths = [row.get(key, "") for key in ("path", "transaction", "counted_up_to")]
    if "error" in row:
        paths.append(row["error"]["path"])
    for write in row.get("writes", ()):
        paths += [write.scope, write.writer]
    long_paths = (path for path in paths if len(path) > MAX_UNCOMPRESSED_LENGTH)
    return {path[: len(path) - len(path) % _PREFIX_UNIT] for path in long_paths}
