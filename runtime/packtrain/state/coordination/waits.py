"""Stored waits for signals and approvals. Triggers on the journal create and end them."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from packtrain.contracts.coordination import Decision, TimedOut, WaitOutcome
from packtrain.errors import RefusedError, StateError
from packtrain.state.coordination.signals import SignalStore
from packtrain.state.database import StateDatabase
from packtrain.state.secret_cipher import SecretCipher

_IS_PENDING = "outcome IS NULL AND (due IS NULL OR due > ?)"
_MAX_SLEEP_SECONDS = 60.0  # so that a change of the system clock is detected


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingWait:
    """The task `path` of the run with the id `run` waits for `signal`, or else for an approval."""

    run: str
    path: str
    signal: str | None
    message: str | None
    """The question of an approval."""
    started: datetime
    deadline: datetime | None


class WaitStore:
    """Reads and resolves the waits in `database`. One task watches for all of this process."""

    def __init__(self, database: StateDatabase, signals: SignalStore, cipher: SecretCipher) -> None:
        self._database = database
        self._cipher = cipher
        self._signals = signals
        self._resolutions: dict[str, asyncio.Future[None]] = {}
        """By wait id. Each is done once that wait has an outcome."""
        self._watch_task: asyncio.Task[None] | None = None

    async def find_outcome(self, wait_id: str) -> WaitOutcome | None:
        """Return the outcome of `wait_id`, or None if it is pending."""
        rows = await self._database.execute(
            "SELECT outcome, value, resolved FROM waits WHERE id = ? AND outcome IS NOT NULL",
            (wait_id,),
        )
        if not rows:
            return None
        [(outcome, value, resolved)] = rows
        if outcome == "timeout":
            return TimedOut()
        if outcome == "signal":
            return self._signals.decode_payload(value)
        decision_time = datetime.fromtimestamp(resolved, UTC)
        comment = self._cipher.decrypt(value) if value else ""
        if not isinstance(comment, str):  # the key file is lost, but the decision is still valid
            comment = ""
        return Decision(is_approved=outcome == "approved", comment=comment, time=decision_time)

    async def wait_for_outcome(self, wait_id: str, deadline: float | None) -> WaitOutcome:
        """Return the outcome of `wait_id` once it has one, at the latest at the time `deadline`."""
        loop = asyncio.get_running_loop()
        resolution = loop.create_future()
        self._resolutions[wait_id] = resolution
        try:
            if self._watch_task is None:
                self._watch_task = loop.create_task(self._watch())
            outcome = await self.find_outcome(wait_id)  # the watcher may have seen it already
            if outcome is not None:
                return outcome
            await _wait_until_deadline(resolution, deadline)
        finally:
            del self._resolutions[wait_id]
        if resolution.done():
            resolution.result()
        else:
            # One statement decides between the timeout and a signal that arrives at this moment.
            await self._database.execute(
                "UPDATE waits SET outcome = 'timeout', due = 0 WHERE id = ? AND outcome IS NULL",
                (wait_id,),
            )
        outcome = await self.find_outcome(wait_id)
        return TimedOut() if outcome is None else outcome

    async def list_pending(self, run_id: str | None = None) -> list[PendingWait]:
        """Return the waits without an outcome, of `run_id` or of all runs, oldest first."""
        query = f"SELECT run, path, signal, message, started, due FROM waits WHERE {_IS_PENDING}"
        values: list[object] = [time.time()]
        if run_id:
            query += " AND run = ?"
            values.append(run_id)
        rows = await self._database.execute(f"{query} ORDER BY number", values)
        return [
            PendingWait(
                run=run,
                path=path,
                signal=signal,
                message=message,
                started=datetime.fromtimestamp(started, UTC),
                deadline=datetime.fromtimestamp(due, UTC) if due else None,
            )
            for run, path, signal, message, started, due in rows
        ]

    async def decide(
        self, run_id: str, path: str | None, *, is_approved: bool, comment: str
    ) -> str:
        """Answer the approval `path` of `run_id`, and return its full path, or raise RefusedError.

        `path` may omit the package's name, or be None if the run waits for only one approval.
        """
        full_path = await self._find_approval(run_id, path)
        now = time.time()
        outcome = "approved" if is_approved else "rejected"
        # Only the run can mask its secrets in `comment`.
        stored_comment = self._cipher.encrypt(comment) if comment else ""
        rows = await self._database.execute(
            "UPDATE waits SET outcome = ?, value = ?, resolved = ?, due = 0 "
            f"WHERE run = ? AND path = ? AND signal IS NULL AND {_IS_PENDING} RETURNING id",
            (outcome, stored_comment, now, run_id, full_path, now),
        )
        if not rows:
            raise RefusedError(f"{full_path} of run {run_id} no longer waits for an approval")
        return full_path

    async def list_ready_runs(self) -> list[str]:
        """Return the ids of the `waiting` runs that have a wait with an outcome or a past deadline.

        A run that is still in its process continues without a resume, and is included until then.
        """
        rows = await self._database.execute(
            "SELECT run FROM waits INDEXED BY waits_by_due_time CROSS JOIN runs ON runs.id = run "
            "WHERE due <= ? AND status = 'waiting' GROUP BY run ORDER BY min(waits.number)",
            (time.time(),),
        )
        return [run_id for (run_id,) in rows]

    async def get_next_deadline(self) -> float | None:
        """Return the timestamp at which the next pending wait times out, or None."""
        [(deadline,)] = await self._database.execute(
            "SELECT min(due) FROM waits WHERE due > ?", (time.time(),)
        )
        return None if deadline is None else float(deadline)

    async def close(self) -> None:
        """Stop watching."""
        if self._watch_task:
            self._watch_task.cancel()
            await asyncio.wait([self._watch_task])

    async def _find_approval(self, run_id: str, path: str | None) -> str:
        paths = [wait.path for wait in await self.list_pending(run_id) if wait.signal is None]
        if not paths:
            raise RefusedError(f"run {run_id} does not wait for an approval")
        matches = [full for full in paths if path in (None, full, full.partition("/")[2])]
        if len(matches) == 1:
            return matches[0]
        problem = f"does not wait for an approval of '{path}'" if path else "needs a task's path"
        raise RefusedError(f"run {run_id} {problem}; its pending approvals are: {', '.join(paths)}")

    async def _watch(self) -> None:
        changes = self._database.changes
        try:
            while self._resolutions:
                version = changes.version
                for (wait_id,) in await self._database.execute(
                    "SELECT id FROM waits WHERE due = 0"
                ):
                    resolution = self._resolutions.get(wait_id)
                    if resolution and not resolution.done():
                        resolution.set_result(None)
                await changes.wait(version)
        except StateError as error:
            for resolution in self._resolutions.values():
                if not resolution.done():
                    resolution.set_exception(error)
        finally:
            self._watch_task = None


async def _wait_until_deadline(future: asyncio.Future[None], deadline: float | None) -> None:
    while not future.done():
        timeout = None
        if deadline is not None:
            timeout = min(deadline - time.time(), _MAX_SLEEP_SECONDS)
            if timeout <= 0:
                return
        await asyncio.wait([future], timeout=timeout)
