"""Persistent scheduler state: each job's cursor, the paused jobs and the skipped fire times."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from packtrain.state.database import StateDatabase
from packtrain.state.file_locks import is_locked

_RUN_AT_FIRE_TIME = (
    "SELECT 1 FROM runs "
    "WHERE identity = ?1 AND scheduled = ?2 AND job IS NOT NULL AND trigger = 'schedule'"
)
_IS_LISTED = "identity IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True, slots=True, kw_only=True)
class Skip:
    """The fire times from `first` to `last` at which `job` did not run, and the `reason`."""

    project: str
    job: str
    first: datetime
    last: datetime
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Cursor:
    """All fire times up to `time` have started a run or been skipped, except for `pending`."""

    time: datetime
    pending: datetime | None


class ScheduleStore:
    """Reads and writes scheduler state in `database`.

    Triggers advance a job's cursor in the same commit that records a run's start or a skip.
    """

    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    async def register_schedules(self, schedules: Mapping[str, str], now: datetime) -> None:
        """Store `schedules`, a digest per job identity. New or changed ones start at `now`."""
        await self._database.execute(
            "INSERT INTO cursors (identity, schedules, time) SELECT key, value, ? "
            "FROM json_each(?) WHERE true ON CONFLICT (identity) DO UPDATE "
            "SET schedules = excluded.schedules, time = excluded.time, pending = NULL "
            "WHERE schedules != excluded.schedules",
            (now.timestamp(), json.dumps(schedules)),
        )

    async def claim_jobs(self, identities: Collection[str], lock_file: Path) -> dict[str, Cursor]:
        """Claim the `identities` that no live scheduler owns, for the holder of `lock_file`.

        Return the cursor of each of the `identities` that the caller now owns.
        """
        execute = self._database.execute
        identities_json = json.dumps(list(identities))
        owners = await execute(
            f"SELECT DISTINCT scheduler FROM cursors WHERE {_IS_LISTED}", [identities_json]
        )
        for (owner,) in owners:
            if owner is None or not is_locked(lock_file.with_name(owner)):
                # Compare-and-swap: of several claimants, only the first still finds `owner`.
                await execute(
                    f"UPDATE cursors SET scheduler = ? WHERE scheduler IS ? AND {_IS_LISTED}",
                    (lock_file.name, owner, identities_json),
                )
        rows = await execute(
            f"SELECT identity, time, pending FROM cursors WHERE scheduler = ? AND {_IS_LISTED}",
            (lock_file.name, identities_json),
        )
        return {
            identity: Cursor(
                time=datetime.fromtimestamp(time, UTC),
                pending=pending and datetime.fromtimestamp(pending, UTC),
            )
            for identity, time, pending in rows
        }

    async def release_jobs(self, identities: Collection[str], lock_file: Path) -> None:
        """Let other schedulers claim those `identities` that the holder of `lock_file` owns."""
        await self._database.execute(
            f"UPDATE cursors SET scheduler = NULL WHERE scheduler = ? AND {_IS_LISTED}",
            (lock_file.name, json.dumps(list(identities))),
        )

    async def delete_cursors(self, prefix: str) -> None:
        """Reset the jobs whose identity starts with `prefix`, so a redeploy does not catch up."""
        await self._database.execute("DELETE FROM cursors WHERE instr(identity, ?) = 1", (prefix,))

    async def has_run(self, identity: str, fire_time: datetime) -> bool:
        """Return True if a schedule has started a run of the job `identity` for `fire_time`."""
        return bool(
            await self._database.execute(_RUN_AT_FIRE_TIME, (identity, fire_time.timestamp()))
        )

    async def mark_pending(self, identity: str, fire_time: datetime) -> None:
        """Record `fire_time` as pending unless it has started, so the cursor may pass it."""
        await self._database.execute(
            "UPDATE cursors SET pending = ?2 "
            f"WHERE identity = ?1 AND NOT EXISTS ({_RUN_AT_FIRE_TIME})",
            (identity, fire_time.timestamp()),
        )

    async def set_paused(self, identity: str, is_paused: bool) -> None:
        """Pause or unpause the job `identity`."""
        if is_paused:
            statement = "INSERT OR IGNORE INTO pauses (identity) VALUES (?)"
        else:
            statement = "DELETE FROM pauses WHERE identity = ?"
        await self._database.execute(statement, (identity,))

    async def get_paused_jobs(self) -> set[str]:
        """Return the identities of the paused jobs."""
        rows = await self._database.execute("SELECT identity FROM pauses")
        return {identity for (identity,) in rows}

    async def record_skip(self, identity: str, skip: Skip) -> None:
        """Record `skip` for the job `identity`, which advances the job's cursor."""
        await self._database.execute(
            "INSERT INTO skips (identity, project, job, first, last, reason) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            (
                identity,
                skip.project,
                skip.job,
                skip.first.timestamp(),
                skip.last.timestamp(),
                skip.reason,
            ),
        )

    async def list_skips(self, limit: int) -> list[Skip]:
        """Return the newest `limit` skips, newest first."""
        query = "SELECT project, job, first, last, reason FROM skips ORDER BY id DESC LIMIT ?"
        return [
            Skip(
                project=project,
                job=job,
                first=datetime.fromtimestamp(first, UTC),
                last=datetime.fromtimestamp(last, UTC),
                reason=reason,
            )
            for project, job, first, last, reason in await self._database.execute(query, (limit,))
        ]
