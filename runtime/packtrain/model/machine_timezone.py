"""The machine's time zone, including one that has no IANA name."""

import os
import struct
from contextlib import suppress
from datetime import tzinfo
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

lazy from tzlocal import get_localzone

from packtrain.errors import RefusedError

_ZONE_ERRORS = (ZoneInfoNotFoundError, ValueError, OSError)
# RFC 8536: a version 2 header and a data block with no transitions and one unused time type.
_EMPTY_TZIF_BLOCK = struct.pack(">5s15x6l7x", b"TZif2", 0, 0, 0, 0, 1, 1)


class _UnnamedZone(ZoneInfo):
    """A zone that is read from TZif content. Unlike its base class, it can then be pickled."""

    _content: bytes

    @classmethod
    def from_content(cls, content: bytes) -> Self:
        zone = cls.from_file(BytesIO(content))
        zone._content = content
        return zone

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnnamedZone.from_content, (self._content,)


def get_machine_timezone() -> tzinfo:
    """Return the zone in the environment variable `TZ`, or else the operating system's."""
    return _load_timezone(os.environ.get("TZ", "").removeprefix(":"))


@cache
def _load_timezone(tz_value: str) -> tzinfo:
    try:
        return _parse_tz_value(tz_value) if tz_value else _load_system_timezone()
    except _ZONE_ERRORS as error:
        reason = f"TZ='{tz_value}' is not a valid time zone" if tz_value else str(error)
        raise RefusedError(
            f"cannot determine the machine's time zone: {reason}; set TZ, or the schedule's "
            "'timezone', to a name such as Europe/Berlin"
        ) from None


def _parse_tz_value(tz_value: str) -> tzinfo:
    """`tz_value` is a file's absolute path, an IANA name, or a POSIX rule such as `UTC0`."""
    if Path(tz_value).is_absolute():
        return _UnnamedZone.from_content(Path(tz_value).read_bytes())
    with suppress(*_ZONE_ERRORS):
        return ZoneInfo(tz_value)
    # `zoneinfo` evaluates a POSIX rule only as the footer of a TZif file.
    return _UnnamedZone.from_content(2 * _EMPTY_TZIF_BLOCK + f"\n{tz_value}\n".encode())


def _load_system_timezone() -> tzinfo:
    zone = get_localzone()
    # `tzlocal` gives this key to a copied /etc/localtime. A stored time could not be loaded by it.
    if str(zone) == "local":
        return _parse_tz_value("/etc/localtime")
    return zone
