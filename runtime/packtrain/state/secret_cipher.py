"""Encryption of the secrets that a resume needs, with a key file that only its owner can read."""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any
lazy import hmac

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from packtrain import system
from packtrain.errors import StateError

_KEY_SIZE = 32
_NONCE_SIZE = 12
_ENCODED_UNSAVED = {"$unsaved": None}


def read_or_create_secret(file: Path, generate_secret: Callable[[], bytes]) -> bytes:
    """Return the content of `file`. One of several concurrent callers creates it, if it is new."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "r+b") as stream:
        system.lock(descriptor)
        stream.seek(0)
        secret = stream.read()
        if not secret:
            secret = generate_secret()
            stream.write(secret)
            stream.flush()
            os.fsync(descriptor)
            system.sync_directory(file.parent)
    return secret


class SecretCipher:
    """Encrypts JSON values with AES-GCM. `key_file` is created on first use."""

    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file

    def encrypt(self, value: Any) -> str:
        """Return the nonce and the ciphertext of `value`, in Base64."""
        nonce = os.urandom(_NONCE_SIZE)
        ciphertext = self._aes.encrypt(nonce, json.dumps(value).encode(), None)
        return b64encode(nonce + ciphertext).decode()

    def decrypt(self, text: str) -> Any:
        """Return the value in `text`, or an encoded `Unsaved` if the key is missing or wrong."""
        if not self._key_file.exists():
            return _ENCODED_UNSAVED
        data = b64decode(text)
        try:
            return json.loads(self._aes.decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], None))
        except InvalidTag:
            return _ENCODED_UNSAVED

    def compute_mac(self, text: str) -> str:
        """Return a digest of `text` that cannot be computed without the key file."""
        mac_key = hmac.digest(self._key, b"mac", "sha256")
        return hmac.digest(mac_key, text.encode(), "sha256").hex()

    @cached_property
    def _aes(self) -> AESGCM:
        try:
            return AESGCM(self._key)
        except ValueError as error:
            raise StateError(f"the key file {self._key_file} cannot be used: {error}") from None

    @cached_property
    def _key(self) -> bytes:
        try:
            return read_or_create_secret(self._key_file, partial(os.urandom, _KEY_SIZE))
        except OSError as error:
            raise StateError(f"the key file {self._key_file} cannot be used: {error}") from None


class NullCipher:
    """The cipher of a runtime without a state file, which has no key and stores no secret."""

    def encrypt(self, value: Any) -> str:
        """Raise TypeError, which makes the codec store `value` as `Unsaved`."""
        raise TypeError("a secret cannot be stored without a key file")

    def decrypt(self, text: str) -> Any:
        """Return an encoded `Unsaved`."""
        return _ENCODED_UNSAVED
