"""Notifications, and the outcomes for which a job sends them."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from packtrain.errors import format_unknown_name
from packtrain.model.base.definition import Definition
from packtrain.model.base.field_types import Frozen
from packtrain.model.key_types import NameList, Tree, create_list_validator, create_mapping_field

PLACEHOLDERS = ("%Project%", "%ExecutionPackage%", "%Status%")
_MAX_PORT = 65535


def split_syslog_address(address: str) -> tuple[str, int] | None:
    """Return the host and port in `address`, or None if it is the path of a Unix socket."""
    host, separator, port = address.rpartition(":")
    if not (separator and port.isdecimal()):
        return None
    if not 1 <= int(port) <= _MAX_PORT:
        raise ValueError(f"the port {port} is not between 1 and {_MAX_PORT}")
    if host.startswith("[") and host.endswith("]"):
        return host[1:-1], int(port)
    if ":" in host:
        raise ValueError(f"'{address}' is ambiguous; write an IPv6 address like [::1]:514")
    return host, int(port)


def _validate_syslog_address(address: str) -> str:
    split_syslog_address(address)
    return address


def _validate_subject(subject: str) -> str:
    for placeholder in re.findall(r"%[A-Za-z]+%", subject):
        if placeholder not in PLACEHOLDERS:
            raise ValueError(format_unknown_name("placeholder", placeholder, PLACEHOLDERS))
    return subject


class Notification(Definition):
    """A message about a run, and the channels (`via`) that deliver it."""

    via: Annotated[tuple[str, ...], create_list_validator(str), Field(min_length=1)] = ("email",)
    connection: str | None = None
    from_: Tree = None
    to: Tree = None
    cc: Tree = None
    subject: Annotated[str, AfterValidator(_validate_subject)] = (
        "%Project%: %ExecutionPackage% %Status%"
    )
    syslog: Annotated[str, AfterValidator(_validate_syslog_address)] = "/dev/log"
    secret: Tree = None
    """The key of a webhook's HMAC signature."""
    options: Annotated[Mapping[str, Tree], Frozen] = create_mapping_field()
    """The settings of a channel that a plugin provides."""
    page: str | None = None

    @model_validator(mode="after")
    def _validate_channel_keys(self) -> Self:
        if "email" in self.via and "webhook" in self.via:
            raise ValueError(
                "email and webhook cannot share one 'connection'; define a notification for each"
            )
        if "email" in self.via:
            required = {"connection": self.connection, "from": self.from_, "to": self.to}
            for key, value in required.items():
                if not value:
                    raise ValueError(f"missing key '{key}', which an email needs")
        if "webhook" in self.via and not self.connection:
            raise ValueError("missing key 'connection', which a webhook needs")
        return self


class Notify(Definition):
    """The names of the notifications that a job sends for each outcome."""

    success: NameList = ()
    failure: NameList = ()
