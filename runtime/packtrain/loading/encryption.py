"""Password-protected package files: scrypt and AES-GCM.

    packtrain-protected 1 scrypt COST BLOCK_SIZE PARALLELISM SALT CHECK NONCE
    the encrypted file, in base64

The header is authenticated. CHECK is derived with the key, to distinguish a wrong password from
corruption.
"""

import os
import unicodedata
from base64 import b64decode, encodebytes
from pathlib import Path

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM
lazy from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from packtrain.errors import TaskError

FORMAT = 1
_MAGIC = b"packtrain-protected "
_COST = 17  # scrypt's N, as a power of 2
_BLOCK_SIZE = 8
_PARALLELISM = 1
_MAX_WORK = 8 << 20  # a header may require 1 GB and a few seconds, but no more


class ProtectionError(TaskError):
    """A protected package cannot be opened."""


def is_protected(content: bytes) -> bool:
    """Return whether `content` starts with the header of a protected file, after any BOM."""
    return content.removeprefix(b"\xef\xbb\xbf").startswith(_MAGIC)


def protect(content: bytes, password: str) -> bytes:
    """Return `content` encrypted with `password`, as a protected file."""
    salt = os.urandom(16)
    nonce = os.urandom(12)
    key, check_value = _derive_key(password, salt, _COST, _BLOCK_SIZE, _PARALLELISM)
    header_fields = [
        FORMAT,
        "scrypt",
        _COST,
        _BLOCK_SIZE,
        _PARALLELISM,
        salt.hex(),
        check_value.hex(),
        nonce.hex(),
    ]
    header = _MAGIC + " ".join(map(str, header_fields)).encode()
    return header + b"\n" + encodebytes(AESGCM(key).encrypt(nonce, content, header))


def unprotect(content: bytes, password: str | None, file: Path) -> bytes:
    """Decrypt `content` with `password`, or raise a `ProtectionError` that names `file`."""
    header, _, body = content[content.index(_MAGIC) :].partition(b"\n")
    header = header.rstrip()
    try:
        version, *header_fields = header.decode().split()[1:]
        if int(version) > FORMAT:
            raise ProtectionError(f"{file} was protected by a newer packtrain; upgrade to open it")
        if password is None:
            raise ProtectionError(
                f"{file} is protected; give its caller a 'password', or set PACKTRAIN_PASSWORD"
            )
        cost, block_size, parallelism = map(int, header_fields[1:4])
        salt, check_value, nonce = map(bytes.fromhex, header_fields[4:])
        if header_fields[0] != "scrypt" or cost > 30:
            raise ValueError
        if not 0 < (1 << cost) * block_size * parallelism <= _MAX_WORK:
            raise ValueError
        key, expected_check_value = _derive_key(password, salt, cost, block_size, parallelism)
        if check_value != expected_check_value:
            raise ProtectionError(f"wrong password for {file}")
        return AESGCM(key).decrypt(nonce, b64decode(body), header)
    except ValueError, OverflowError, InvalidTag:
        raise ProtectionError(f"the protected package {file} is damaged or was altered") from None


def _derive_key(
    password: str, salt: bytes, cost: int, block_size: int, parallelism: int
) -> tuple[bytes, bytes]:
    """Return the AES key and the check value for `password`."""
    password_bytes = unicodedata.normalize("NFC", password).encode(errors="surrogateescape")
    derived = Scrypt(salt, 40, 1 << cost, block_size, parallelism).derive(password_bytes)
    return derived[:32], derived[32:]
