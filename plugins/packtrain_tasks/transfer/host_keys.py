"""Verification of an SSH server's host key."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from packtrain import TaskError
from packtrain_tasks.common import paths


class HostKeyVerifier:
    """Trusts the `host_keys` of `host` and `port`, or if there are none, those in `known_hosts`.

    Each of `host_keys` is a `SHA256:` fingerprint or a public key in OpenSSH format.
    """

    def __init__(self, host: str, port: int, host_keys: Sequence[str], known_hosts: Path) -> None:
        self._host_name = host if port == 22 else f"[{host}]:{port}"
        self._known_hosts = known_hosts
        self._revoked_keys: set[str] = set()
        self._trusted_entries = [host_key.split() for host_key in host_keys]
        """The whitespace-separated fields of each trusted key or fingerprint."""
        self._source = "'host_key'"
        if not host_keys:
            self._source = str(known_hosts)
            self._read_known_hosts()

    def get_trusted_algorithms(self) -> set[str]:
        """Return the algorithms to request first, since a server may have a key for each."""
        algorithms = {field for entry in self._trusted_entries for field in entry[:2]}
        if "ssh-rsa" in algorithms:
            algorithms |= {"rsa-sha2-512", "rsa-sha2-256"}
        return algorithms

    def verify_key(self, algorithm: str, encoded_key: str) -> None:
        """Raise `TaskError` unless the base64 `encoded_key`, of `algorithm`, is trusted."""
        digest = sha256(b64decode(encoded_key)).digest()
        fingerprint = f"SHA256:{b64encode(digest).decode().rstrip('=')}"
        trusted_fields = {field for entry in self._trusted_entries for field in entry}
        if encoded_key in self._revoked_keys:
            raise TaskError(f"the host key of {self._host_name} is revoked in {self._source}")
        if trusted_fields & {encoded_key, fingerprint, f"{fingerprint}="}:
            return
        if trusted_fields:
            raise TaskError(
                f"the host key of {self._host_name} is not the one in {self._source}, so this may "
                f"be another machine; ask its owner whether the key is now {fingerprint}"
            )
        raise TaskError(
            f"the host key of {self._host_name} is unknown. If its owner confirms the fingerprint, "
            f'add host_key: "{fingerprint}" to the connection, or this line to '
            f"{self._known_hosts}: {self._host_name} {algorithm} {encoded_key}"
        )

    def _read_known_hosts(self) -> None:
        """Load the keys of this host and all revoked keys, and ignore every other line."""
        lines = []
        with paths.translate_os_errors(f"read {self._known_hosts}"), suppress(FileNotFoundError):
            lines = self._known_hosts.read_text("utf-8-sig", "replace").splitlines()
        for line in lines:
            match line.split():
                case ["@revoked", _, _, key, *_]:
                    self._revoked_keys.add(key)
                case [hosts, algorithm, key, *_] if hosts[0] not in "#@":
                    if self._matches_host(hosts):
                        self._trusted_entries.append([algorithm, key])

    def _matches_host(self, hosts: str) -> bool:
        """Match the host field of a known_hosts line: a hashed name, or a list of patterns."""
        if hosts.startswith("|1|"):
            with suppress(ValueError):
                salt, digest = map(b64decode, hosts.split("|")[2:])
                return hmac.digest(salt, self._host_name.encode(), "sha1") == digest
        matching_patterns = [
            pattern
            for pattern in hosts.lower().split(",")
            if paths.compile_pattern(pattern.lstrip("!"))(self._host_name)
        ]
        is_negated = any(pattern.startswith("!") for pattern in matching_patterns)
        return bool(matching_patterns) and not is_negated
