"""The settings under `executors.dask` of a project."""

from ipaddress import ip_address
from typing import Self
from urllib.parse import urlsplit

from pydantic import model_validator

from packtrain.model import Duration, Interval, Settings, Text


class Tls(Settings):
    """The paths of PEM files, relative to the project directory."""

    ca: Text
    certificate: Text
    key: Text | None = None


class ClusterSettings(Settings):
    """How to reach a Dask cluster. A worker is lost after `lost_after` seconds of silence."""

    short_form = "address"

    address: Text
    tls: Tls | None = None
    allow_unencrypted: bool = False
    preload: tuple[str, ...] = ()
    grace: Duration = 2.0
    connect_timeout: Interval = 10.0
    lost_after: Interval = 60.0

    @model_validator(mode="after")
    def _validate_address(self) -> Self:
        parts = urlsplit(self.address)
        if parts.scheme not in ("tcp", "tls") or not parts.hostname or not parts.port:
            raise ValueError("write the address as tls://host:port or tcp://host:port")
        if parts.scheme == "tls" and not self.tls:
            raise ValueError("a tls:// address needs 'tls', with its 'ca', 'certificate' and 'key'")
        if parts.scheme == "tcp" and self.tls:
            raise ValueError("with 'tls', the address must begin with tls://")
        self.validate_encryption(self.address)
        return self

    def validate_encryption(self, address: str) -> None:
        """Raise `ValueError` if traffic to `address` would cross the network unencrypted.

        This also applies to workers, since a remote one can join a scheduler that is on loopback.
        """
        parts = urlsplit(address)
        if not (parts.scheme == "tls" or self.allow_unencrypted or _is_loopback(parts.hostname)):
            raise ValueError(
                f"{address} is not on loopback, so secrets would cross the network in clear; "
                "use mutual TLS, or set allow_unencrypted: true"
            )


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False
