"""An in-memory index of a run's log lines, for reading any page of the log directly."""

import asyncio
import json
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import get_args

from packtrain.events import Level
from packtrain.state.database import StateDatabase

_BATCH_ROW_COUNT = 20_000  # limits how long one query delays the scheduler's use of the database

LIFECYCLE_LEVELS: Mapping[str, Level] = {
    "failed": "error",
    "interrupted": "error",
    "cancelled": "warning",
    "task_retrying": "warning",
}
"""The level of a lifecycle event, by its status or else its event name. The default is `info`."""

_PATH = "json_extract(body, '$.path')"
_STATUS = "json_extract(body, '$.status')"
_IS_LINE = f"""CASE
    WHEN event IN ('log', 'run_started', 'run_finished', 'task_retrying') THEN true
    WHEN event IN ('task_started', 'task_finished')
        THEN json_extract(body, '$.kind') NOT IN ('pass', 'handler', 'child')
        AND {_STATUS} IS NOT 'not_run'
    END"""
_LEVEL = f"""CASE coalesce({_STATUS}, event)
    WHEN 'log' THEN json_extract(body, '$.level')
    {" ".join(f"WHEN '{status}' THEN '{level}'" for status, level in LIFECYCLE_LEVELS.items())}
    ELSE 'info' END"""
_SEARCHABLE_TEXT = "printf('%s %s %s %s %s', {})".format(
    ", ".join(
        f"json_extract(body, '$.{field}')"
        for field in ("path", "message", "fields", "status", "error.message")
    )
)


class LogIndex:
    """The journal positions of the log lines of `run_id` that match a filter.

    Lines are `Log` events, and the starts, retries and ends of the run and its tasks. A line
    matches if it is at or under `task_path`, has at least `min_level` and contains `search_text`.
    An empty `task_path` or `search_text` matches every line.
    """

    def __init__(
        self,
        database: StateDatabase,
        run_id: str,
        task_path: str,
        min_level: Level,
        search_text: str,
    ) -> None:
        self._database = database
        self._run_id = run_id
        self._task_path = task_path
        self._search_text = search_text
        self._query = _build_query(task_path, min_level, search_text)
        self._positions = array("q")
        self._last_scanned_position = 0
        self._scan_lock = asyncio.Lock()

    async def find_positions(self, until: int | None = None) -> Sequence[int]:
        """Return the matching positions up to `until`. Only new journal rows are scanned."""
        async with self._scan_lock:
            row_count = _BATCH_ROW_COUNT
            while row_count == _BATCH_ROW_COUNT:
                [row] = await self._database.execute(
                    self._query,
                    (self._run_id, self._last_scanned_position, self._task_path, self._search_text),
                )
                last_position, row_count, matches_json, *_ = row
                self._positions.extend(sorted(json.loads(matches_json)))
                self._last_scanned_position = last_position or self._last_scanned_position
        end_index = bisect_right(self._positions, until or self._last_scanned_position)
        return self._positions[:end_index]


def _build_query(task_path: str, min_level: Level, search_text: str) -> str:
    conditions = [_IS_LINE]
    if min_level != "debug":
        all_levels = get_args(Level.__value__)
        levels = all_levels[all_levels.index(min_level) :]
        conditions.append(f"{_LEVEL} IN {(*levels, '')}")
    if task_path:
        conditions.append(f"substr({_PATH} || '/', 1, length(?3) + 1) IN (?3 || '/', ?3 || '[')")
    if search_text:
        conditions.append(f"instr(lower({_SEARCHABLE_TEXT}), lower(?4))")
    is_match = " AND ".join(conditions)
    # ?3 and ?4 are selected so that the query takes four parameters with any filter.
    return (
        f"SELECT max(id), count(*), json_group_array(id) FILTER (WHERE {is_match}), ?3, ?4 "
        "FROM (SELECT id, event, body FROM unabridged WHERE run = ?1 AND id > ?2 "
        f"ORDER BY id LIMIT {_BATCH_ROW_COUNT})"
    )
