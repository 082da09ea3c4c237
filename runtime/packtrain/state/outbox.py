"""The outbox table: notifications that await delivery, and the outcome of earlier ones."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from packtrain.errors import RefusedError
from packtrain.model import Secret
from packtrain.model.values.serialization import decode_value, encode_value
from packtrain.state.database import StateDatabase
from packtrain.state.secret_cipher import SecretCipher

# After this many messages with one `group_key` in the window, further ones are merged into one
# delayed message with a repeat count.
_MAX_UNGROUPED_MESSAGES = 3
_GROUP_WINDOW_SECONDS = 3600

_LEASE_SECONDS = 120
_DELIVERY_COLUMNS = "id, run, notification, channel, subject, status, tries, error, created"


@dataclass(frozen=True, slots=True, kw_only=True)
class OutboxMessage:
    """One notification for one channel. `content` has everything that delivery requires.

    `key` identifies the message for deduplication. Messages with the same `group_key` report the
    same failure, and are rate-limited together.
    """

    key: str
    run: str
    identity: str
    notification: str
    channel: str
    subject: str
    content: Mapping[str, Any]
    group_key: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Delivery:
    """The delivery status of one message. The field names are keys of the JSON output."""

    id: int
    run: str
    notification: str
    channel: str
    subject: str
    status: str  # pending, sent, failed, muted or discarded
    tries: int
    error: str | None
    created: datetime


class LeasedMessage(NamedTuple):
    """A message that is reserved for one delivery attempt."""

    delivery: Delivery
    content: Any
    """A mapping, or `Unsaved` if the key file is lost."""
    repeat_count: int


class Outbox:
    """Reads and writes the outbox in `database`. Message content is encrypted with `cipher`."""

    def __init__(self, database: StateDatabase, cipher: SecretCipher) -> None:
        self._database = database
        self._cipher = cipher

    async def add(self, message: OutboxMessage) -> None:
        """Queue `message`, unless a message with the same `key` exists."""
        now = time.time()
        content = self._encrypt_content(message.content)
        is_muted = await self._database.execute(
            "SELECT 1 FROM mutes WHERE identity = ? AND until > ?", (message.identity, now)
        )
        recent_rows = await self._database.execute(
            "SELECT id, status = 'pending' AND repeats > 0 AND tries = 0 FROM outbox "
            "WHERE fold = ? AND created > ? AND status != 'muted' ORDER BY id",
            (message.group_key, now - _GROUP_WINDOW_SECONDS),
        )
        repeat_count = 0
        due_time = now
        if len(recent_rows) >= _MAX_UNGROUPED_MESSAGES and not is_muted:
            last_id, is_unsent_group = recent_rows[-1]
            if is_unsent_group:
                await self._database.execute(
                    "UPDATE outbox SET repeats = repeats + 1, content = ?, run = ? WHERE id = ?",
                    (content, message.run, last_id),
                )
                return
            repeat_count = 1
            due_time += _GROUP_WINDOW_SECONDS
        await self._database.execute(
            "INSERT OR IGNORE INTO outbox (key, run, notification, channel, subject, content, "
            "fold, status, repeats, created, due) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                message.key,
                message.run,
                message.notification,
                message.channel,
                message.subject,
                content,
                message.group_key,
                "muted" if is_muted else "pending",
                repeat_count,
                now,
                due_time,
            ),
        )

    async def lease_next_due(self) -> LeasedMessage | None:
        """Lease the oldest due message, so that no other process sends it. None if none is due."""
        now = time.time()
        # A due time beyond this was stored before the system clock was set back.
        max_due_time = now + 2 * _GROUP_WINDOW_SECONDS
        query = (
            f"SELECT {_DELIVERY_COLUMNS}, content, repeats, due FROM outbox "
            "WHERE status = 'pending' AND (due <= ? OR due > ?) ORDER BY id LIMIT 1"
        )
        while rows := await self._database.execute(query, (now, max_due_time)):
            *delivery_row, stored_content, repeat_count, due_time = rows[0]
            delivery = _parse_delivery(delivery_row)
            is_leased = await self._database.execute(
                "UPDATE outbox SET due = ?, tries = tries + 1 "
                "WHERE id = ? AND due = ? RETURNING id",
                (now + _LEASE_SECONDS, delivery.id, due_time),
            )
            if is_leased:
                content = decode_value(json.loads(stored_content), self._cipher.decrypt).value
                return LeasedMessage(delivery, content, repeat_count)
        return None

    async def mark_sent(self, message_id: int) -> None:
        """Record that `message_id` was delivered, even if it was discarded meanwhile."""
        await self._database.execute(
            "UPDATE outbox SET status = 'sent', error = NULL, due = ?, content = ? WHERE id = ?",
            (time.time(), self._encrypt_content({}), message_id),
        )

    async def record_failure(
        self, message_id: int, error: str, retry_delay: float | None, content: Mapping[str, Any]
    ) -> None:
        """Record a failed attempt. It is retried with `content` unless `retry_delay` is None."""
        status = "failed" if retry_delay is None else "pending"
        due_time = time.time() + (retry_delay or 0)
        await self._database.execute(
            "UPDATE outbox SET status = ?, error = ?, due = ?, content = ? "
            "WHERE id = ? AND status != 'discarded'",
            (status, error, due_time, self._encrypt_content(content), message_id),
        )

    async def retry_now(self) -> None:
        """Make every undelivered message due, except those in their first attempt."""
        await self._database.execute(
            "UPDATE outbox SET status = 'pending', due = 0 WHERE status = 'failed' "
            "OR (status = 'pending' AND (error IS NOT NULL OR tries = 0))"
        )

    async def discard(self, message_id: int) -> None:
        """Stop delivering `message_id`. Raise RefusedError unless it is pending or failed."""
        updated_rows = await self._database.execute(
            "UPDATE outbox SET status = 'discarded', content = '{}' "
            "WHERE id = ? AND status IN ('pending', 'failed') RETURNING id",
            (message_id,),
        )
        if not updated_rows:
            raise RefusedError(f"the outbox has no undelivered message {message_id}")

    async def list_deliveries(self, limit: int, *, undelivered: bool = False) -> list[Delivery]:
        """Return the newest `limit` messages; with `undelivered`, only pending and failed ones."""
        rows = await self._database.execute(
            f"SELECT {_DELIVERY_COLUMNS} FROM outbox "
            "WHERE status IN ('pending', 'failed') OR NOT ? ORDER BY id DESC LIMIT ?",
            (undelivered, limit),
        )
        return [_parse_delivery(row) for row in rows]

    async def mute(self, identity: str, seconds: float) -> None:
        """Store the messages of the job `identity` as muted for the next `seconds`."""
        query = "INSERT OR REPLACE INTO mutes (identity, until) VALUES (?, ?)"
        await self._database.execute(query, (identity, time.time() + seconds))

    async def mark_notified(self, run_id: str) -> None:
        """Record that no notification about the end of `run_id` remains to be queued."""
        await self._database.execute("DELETE FROM unannounced WHERE run = ?", (run_id,))

    def _encrypt_content(self, content: Mapping[str, Any]) -> str:
        return json.dumps(encode_value(Secret(dict(content)), self._cipher.encrypt))


def _parse_delivery(row: Any) -> Delivery:
    fields: dict[str, Any] = dict(zip(_DELIVERY_COLUMNS.split(", "), row, strict=True))
    fields["created"] = datetime.fromtimestamp(fields["created"], UTC)
    return Delivery(**fields)
