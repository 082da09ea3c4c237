"""Idempotency keys, with which a repeated request returns the run of the first."""

import json
from contextlib import suppress
from typing import NamedTuple

from packtrain.errors import (
    DuplicateRequestError,
    IdempotencyKeyError,
    OverlapError,
    RefusedError,
)
from packtrain.events import to_json_value
from packtrain.runtime.launch.run_locks import RunLocks, compute_digest
from packtrain.runtime.request import Request
from packtrain.runtime.result import unwrap_secrets
from packtrain.state.repository import StateRepository

MAX_KEY_LENGTH = 255

_KEY_PREFIX = "request:"  # the keys of triggers are in the same table


class KeyClaim(NamedTuple):
    """The stored form of an idempotency `key`, and the digest of the request that first used it."""

    key: str
    request_digest: str

    def to_stored(self) -> dict[str, str]:
        """Return the items for the `request` of an event. SQL triggers read their keys."""
        return {"idempotency_key": self.key, "request_digest": self.request_digest}


async def claim_idempotency_key(
    repository: StateRepository | None, locks: RunLocks, identity: str, request: Request
) -> KeyClaim:
    """Lock the idempotency key of `request`, a start of `identity`, in `locks`.

    The caller must store the claim before it releases `locks`, or start nothing. If the key has a
    run, raise DuplicateRequestError, or IdempotencyKeyError if that run's request was different.
    """
    key = request.get("idempotency_key")
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LENGTH or not key.isprintable():
        raise RefusedError(
            f"idempotency_key must be a string of 1 to {MAX_KEY_LENGTH} printable characters"
        )
    if repository is None:
        raise RefusedError("idempotency_key needs a state file; use Runtime(state=...)")
    claim = KeyClaim(_KEY_PREFIX + key, _compute_request_digest(repository, identity, request))
    lock_file = repository.lock_directory / f"key-{compute_digest(key)}"
    keyed_run = await repository.queue.find_keyed_run(claim.key)
    is_locked = False
    while not (keyed_run or is_locked):
        with suppress(OverlapError):  # its holder is about to store the key, or to be rejected
            await locks.lock_file(lock_file, "the idempotency key is in use", OverlapError)
            is_locked = True
        keyed_run = await repository.queue.find_keyed_run(claim.key)
    if keyed_run is None:
        return claim
    if keyed_run.request_digest != claim.request_digest:
        raise IdempotencyKeyError(
            f"the idempotency key '{key}' belongs to run {keyed_run.run_id}, which was requested "
            "with another job, package, environment or parameters; use a new key"
        )
    raise DuplicateRequestError(keyed_run.run_id)


def _compute_request_digest(repository: StateRepository, identity: str, request: Request) -> str:
    """The digest is keyed, since a plain one would let a sensitive parameter be guessed."""
    inputs = [
        identity,
        request.get("env"),
        request.get("scheduled_time"),
        unwrap_secrets(request.get("parameters") or {}),
        request.get("connections") or {},
    ]
    return repository.cipher.compute_mac(json.dumps(to_json_value(inputs), sort_keys=True))
