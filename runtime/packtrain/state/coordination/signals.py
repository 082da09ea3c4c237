"""Stored signals. A task's signal gets here through its `SignalSent` event in the journal."""

import json
import time
from collections.abc import Mapping
from typing import Any

from packtrain.errors import StateError
from packtrain.model import Secret
from packtrain.model.values.serialization import UnsavedValue, decode_value
from packtrain.state.database import StateDatabase
from packtrain.state.secret_cipher import SecretCipher


class SignalStore:
    """Stores signals in `database`, and decodes their payloads with `cipher`."""

    def __init__(self, database: StateDatabase, cipher: SecretCipher) -> None:
        self._database = database
        self._cipher = cipher

    async def send(self, name: str, encoded_payload: Any, key: str | None) -> bool:
        """Store the signal `name`. Return False if one with the same `name` and `key` exists.

        The payload is encrypted, since it may be bound to a sensitive parameter.
        """
        stored_payload = self._cipher.encrypt(encoded_payload) if encoded_payload else {}
        rows = await self._database.execute(
            "INSERT OR IGNORE INTO signals (name, key, payload, created) VALUES (?, ?, ?, ?) "
            "RETURNING id",
            (name, key, json.dumps(stored_payload), time.time()),
        )
        return bool(rows)

    def decode_payload(self, stored_payload: str) -> Mapping[str, Any]:
        """Return the payload in `stored_payload`. A task's secret in it is a `Secret`."""
        encoded_payload = json.loads(stored_payload)
        if isinstance(encoded_payload, str):
            encoded_payload = self._cipher.decrypt(encoded_payload)
        payload: Mapping[str, Any] = decode_value(encoded_payload, self._cipher.decrypt)
        contents = [payload]
        if not isinstance(payload, UnsavedValue):
            contents = [value.value for value in payload.values() if isinstance(value, Secret)]
        if any(isinstance(content, UnsavedValue) for content in contents):
            raise StateError(
                f"a signal's payload cannot be decrypted: the key file of {self._database.file} "
                "is lost"
            )
        return payload
