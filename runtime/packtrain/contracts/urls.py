"""The login in a connection URL, parsed the same way for connecting and for masking."""

import re
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_MAX_SEPARATORS = 32
_MIN_ALTERNATIVE_LENGTH = 4
_USER = re.compile(r"[^/:?]*")
# libpq takes several hosts, and SQL Server a backslash and an instance name.
_HOST = r"(?:\[[^\]]*\]|[^:@,]*)(?::\d*)?"
_HOSTS = re.compile(rf"{_HOST}(?:,{_HOST})*")


class Login(NamedTuple):
    """The credentials of a URL, and the text after them."""

    user: str | None
    password: str | None
    address: str
    """The rest of the URL: host, port, path and query."""


def split_login(url: str) -> Login:
    """Return the percent-decoded user and password of `url`, and the text after them."""
    user, password, address = _split_raw_login(url.partition("://")[2])
    return Login(unquote(user or "") or None, unquote(password or "") or None, address)


def find_raw_passwords(url: str) -> list[str]:
    """Return the password of `url` as written, then those of its other possible parses."""
    rest = url.partition("://")[2]
    if "@" not in rest:
        return []
    passwords = [_split_raw_login(rest).password or ""]
    longest = _split_at(rest, rest.rindex("@"))
    if longest and longest.password and len(longest.password) >= _MIN_ALTERNATIVE_LENGTH:
        passwords.append(longest.password)
    try:
        standard = urlsplit(f"//{rest}")
    except ValueError:
        return passwords
    # Masking the "p" of the unescaped password "p@ss/word" would mask every "p".
    is_plausible = "." in (standard.hostname or "") or standard.hostname == "localhost"
    if standard.password and (is_plausible or len(standard.password) >= _MIN_ALTERNATIVE_LENGTH):
        passwords.append(standard.password)
    return passwords


def _split_raw_login(rest: str) -> Login:
    """Split `rest` at the first "@" that a valid address follows, or else at the last one.

    This is the parse of RFC 3986 for a valid URL, and it also accepts an unescaped password.
    """
    without_login = Login(None, None, rest)
    if "@" not in rest or _is_address(rest):
        return without_login
    logins = []
    for separator in islice(re.finditer("@", rest), _MAX_SEPARATORS):
        if login := _split_at(rest, separator.start()):
            if _is_address(login.address):
                return login
            logins.append(login)
    return logins[-1] if logins else without_login


def _split_at(rest: str, index: int) -> Login | None:
    user, _, password = rest[:index].partition(":")
    if not _USER.fullmatch(user):
        return None
    return Login(user, password, rest[index + 1 :])


def _is_address(text: str) -> bool:
    """Return whether `text` is `host:port/path?query`, with "@" only in the query's values."""
    # The hosts are matched separately, since `urlsplit` rejects a list of IPv6 addresses.
    hosts = re.split("[/?]", text, maxsplit=1)[0]
    parts = urlsplit(f"//host{text[len(hosts) :]}", allow_fragments=False)
    if "@" in hosts + parts.path or not _HOSTS.fullmatch(hosts):
        return False
    for parameter in parts.query.split("&"):
        key, _, value = parameter.partition("=")
        # In "a?b=c@host/db", a path follows the "@". In "?key=/home/a@b/file", it is one path.
        precedes_path = "/" in value.partition("@")[2] and not value.startswith("/")
        if "@" in key or precedes_path:
            return False
    return True
