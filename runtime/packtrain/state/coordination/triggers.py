"""The stored triggers of jobs, and the occurrences that SQL triggers and file scans add."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from packtrain.state.coordination.payload_rules import PayloadRules
from packtrain.state.database import StateDatabase

_UPSERT_SOURCES = """INSERT INTO trigger_sources SELECT
        json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]'), ?, json_extract(value, '$[4]')
    FROM json_each(?) WHERE true
    ON CONFLICT (identity, trigger, source) DO UPDATE SET parameters = excluded.parameters"""
_DELETE_OTHER_SOURCES = """DELETE FROM trigger_sources WHERE project = ?
    AND (identity, trigger, source) NOT IN (
        SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
        FROM json_each(?)
    )"""
_MARK_SIGNALS_RECEIVED = """INSERT OR REPLACE INTO signal_cursors
    SELECT name, 'triggers', max(id) FROM signals
    WHERE name IN (SELECT source FROM trigger_sources WHERE kind = 'signal') GROUP BY name"""
# A trigger fires once each of its sources has occurred, which is at the latest of their first
# occurrences. A file occurrence counts even if its trigger has been removed since.
_LIST_FIRINGS = """SELECT firing.id, firing.identity, firing.trigger, source, data FROM (
        SELECT identity, trigger, max(first_id) AS id FROM (
            SELECT identity, trigger, min(id) AS first_id FROM trigger_occurrences
            GROUP BY identity, trigger, source
        ) AS heads GROUP BY identity, trigger HAVING count(*) >= (
            SELECT count(*) FROM trigger_sources
            WHERE identity = heads.identity AND trigger = heads.trigger
        )
    ) AS firing JOIN trigger_occurrences USING (id) ORDER BY id"""


class TriggerSource(NamedTuple):
    """One `source` of the trigger with the key `trigger` of the job `identity`."""

    identity: str
    trigger: str
    source: str
    kind: str
    parameters: PayloadRules | None = None


class Firing(NamedTuple):
    """The occurrence `id`, which completes the condition of `trigger` of the job `identity`."""

    id: int
    identity: str
    trigger: str
    source: str
    data: str


class FileStatus(NamedTuple):
    """What `stat` reports of a file."""

    size: int
    mtime_ns: int
    ctime_ns: int


class KnownFile(NamedTuple):
    """A file that has triggered a job with `status`. It `is_removed` if a later scan missed it."""

    status: FileStatus
    is_removed: bool


class TriggerStore:
    """Reads and writes the triggers in `database`."""

    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    async def register(self, project_name: str, sources: Sequence[TriggerSource]) -> None:
        """Make `sources` those of `project_name`. From now on their occurrences are stored."""
        execute = self._database.execute
        query = "SELECT 1 FROM trigger_sources WHERE project = ? LIMIT 1"
        if sources or await execute(query, (project_name,)):
            values = (project_name, json.dumps(sources))
            await execute(_UPSERT_SOURCES, values)
            await execute(_MARK_SIGNALS_RECEIVED)
            await execute(_DELETE_OTHER_SOURCES, values)

    async def list_payload_rules(self, signal_name: str) -> list[PayloadRules]:
        """Return the parameters of each job that `signal_name` triggers."""
        rows = await self._database.execute(
            "SELECT parameters FROM trigger_sources "
            "WHERE source = ? AND kind = 'signal' AND parameters IS NOT NULL",
            (signal_name,),
        )
        return [json.loads(rules) for (rules,) in rows]

    async def list_firings(self) -> list[Firing]:
        """Return the oldest firing of each trigger that has one, oldest first."""
        return [Firing(*row) for row in await self._database.execute(_LIST_FIRINGS)]

    async def remove_firing(self, firing: Firing) -> None:
        """Remove the occurrences of the trigger of `firing`, up to and including that one."""
        await self._database.execute(
            "DELETE FROM trigger_occurrences WHERE identity = ? AND trigger = ? AND id <= ?",
            (firing.identity, firing.trigger, firing.id),
        )

    async def list_known_files(self, identity: str) -> dict[str, KnownFile]:
        """Return the files that have triggered the job `identity`, by path."""
        # A name that is not UTF-8 has lone surrogates, which SQLite stores but sqlite3 rejects.
        rows = await self._database.execute(
            "SELECT CAST(path AS BLOB), size, mtime_ns, ctime_ns, removed FROM trigger_files "
            "WHERE identity = ?",
            (identity,),
        )
        return {
            path.decode(errors="surrogatepass"): KnownFile(FileStatus(*status), removed is not None)
            for path, *status, removed in rows
        }

    async def add_files(self, identity: str, trigger: str, files: Mapping[str, FileStatus]) -> None:
        """Store the arrival of `files` as one occurrence, and remember them, atomically."""
        data = json.dumps([(path, *status) for path, status in files.items()])
        await self._database.execute(
            "INSERT INTO trigger_occurrences (identity, trigger, source, data) "
            "VALUES (?, ?, '', ?)",
            (identity, trigger, data),
        )

    async def set_removed(self, identity: str, paths: Collection[str], is_removed: bool) -> None:
        """Record whether the known files `paths` of the job `identity` are missing."""
        await self._database.execute(
            "UPDATE trigger_files SET removed = ? "
            "WHERE identity = ? AND path IN (SELECT value FROM json_each(?))",
            (time.time() if is_removed else None, identity, json.dumps(list(paths))),
        )
