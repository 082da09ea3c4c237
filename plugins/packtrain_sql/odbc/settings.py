"""The settings of ODBC and SQL Server connections. pyodbc is imported only to connect."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

from pydantic import Field, model_validator

from packtrain.contracts.urls import split_login
from packtrain.model import Duration, Text
from packtrain_sql.connection import SqlDatabase, require_driver
from packtrain_sql.odbc.connection_strings import (
    ODBC_KEY_BY_SETTING,
    normalize_server,
    parse_odbc_attributes,
    parse_sql_server_settings,
)
lazy from packtrain_sql.odbc.session import OdbcSession
lazy from packtrain_sql.odbc.vendor_sessions import open_session

_MAX_LOGIN_TIMEOUT = 65534
"""The maximum of Microsoft's driver, in seconds. It replaces a timeout of 0 (no limit)."""
_QUERY_START = re.compile(r"(?i)[\s;(]*+(SELECT|WITH)\b")
# T-SQL needs no semicolon before another statement, so these match at any position.
_SIDE_EFFECT_KEYWORD = re.compile(
    r"(?i)\b(INSERT|UPDATE|DELETE|MERGE|TRUNCATE|INTO|NEXT|WRITETEXT|UPDATETEXT|SEND|RECEIVE"
    r"|CREATE|ALTER|DROP|ENABLE|DISABLE|GRANT|DENY|REVOKE|ADD|DBCC|BACKUP|RESTORE|RECONFIGURE|KILL"
    r"|EXEC|EXECUTE|CALL|GO|SET|USE|BEGIN|COMMIT|ROLLBACK|SAVE|OPENQUERY|OPENROWSET"
    r"|UPDLOCK|XLOCK|HOLDLOCK|TABLOCKX?|SERIALIZABLE|REPEATABLEREAD)\b"
)


class Odbc(SqlDatabase):
    """Any ODBC source: `odbc://user@dsn`, or `odbc://?Driver=name&Server=host`."""

    connection_string: Text | None = Field(None, repr=False)
    user: Text | None = None
    password: Text | None = Field(None, repr=False)
    driver: Text | None = None
    attributes: Mapping[str, Text] | None = None
    connect_timeout: Duration = 15.0

    @model_validator(mode="after")
    def _validate_data_source(self) -> Self:
        self.build_connection_string()
        return self

    def build_connection_string(self) -> str:
        """Return the connection string for the driver. Raise `ValueError` if it is invalid."""
        user, password, url_remainder = split_login(self.url)
        address, _, query = url_remainder.partition("?")
        layers: list[Mapping[str, str | None]] = [
            self._get_default_attributes(unquote(address).rstrip("/")),
            dict(parse_qsl(query, keep_blank_values=True)),
            {"Driver": self.driver, "UID": self.user or user, "PWD": self.password or password},
            self.attributes or {},
        ]
        # Keys are merged case-insensitively, since a driver would use the first duplicate.
        merged = {
            key.upper(): (key, value)
            for layer in layers
            for key, value in layer.items()
            if value is not None
        }
        if merged.keys().isdisjoint(("DSN", "FILEDSN", "DRIVER")):
            raise ValueError("expected a data source, as in odbc://warehouse, or a 'driver'")
        return ";".join(_format_attribute(key, value) for key, value in merged.values())

    def _get_default_attributes(self, address: str) -> dict[str, str | None]:
        """Return the attributes of `connection_string` and of the URL's `address`."""
        string_settings = parse_odbc_attributes(self.connection_string or "")
        if address:
            return {**string_settings, "DSN": address}
        return {**string_settings}

    def _get_login_timeout(self) -> float:
        return self.connect_timeout

    async def open(self, folder: Path) -> OdbcSession:
        require_driver("pyodbc", "odbc")
        timeout = max(1, round(self._get_login_timeout()))
        return await open_session(self.build_connection_string(), timeout, read_only=self.read_only)

    async def was_committed(self, folder: Path, receipt: Any) -> None:
        """Return None (unknown), since ODBC cannot query the status of a transaction."""


class SqlServer(Odbc):
    """A SQL Server database: `mssql://user:password@host:1433/name`."""

    server: Text | None = None
    database: Text | None = None
    allow_invalid_certificate: bool = False

    def is_read_only_script(self, script: str) -> bool:
        """Return True for a query with no side-effect keyword. T-SQL functions cannot write."""
        return bool(_QUERY_START.match(script)) and not _SIDE_EFFECT_KEYWORD.search(script)

    def _get_default_attributes(self, address: str) -> dict[str, str | None]:
        string_settings = parse_sql_server_settings(self.connection_string or "")
        host, _, database = address.partition("/")
        host = re.sub(r":(\d+)$", r",\1", host).replace("[", "").replace("]", "")
        default_server = "localhost" if self.connection_string else None
        server = self.server or host or string_settings.get("server", default_server)
        if not server:
            raise ValueError("expected a server, as in mssql://user@host/database")
        keys = [*(self.attributes or ()), *dict(parse_qsl(self.url.partition("?")[2]))]
        has_login = (
            self.user
            or split_login(self.url)[0]
            or {"UID", "AUTHENTICATION"} & {*map(str.upper, keys)}
            or {"user", "authentication"} & string_settings.keys()
        )
        trusts_certificate = (
            self.allow_invalid_certificate
            or string_settings.get("trust_server_certificate") == "yes"
        )
        return {
            "Driver": "ODBC Driver 18 for SQL Server",
            "Server": normalize_server(server),
            "Database": self.database or database or string_settings.get("database"),
            "Encrypt": string_settings.get("encrypt", "yes"),
            "TrustServerCertificate": "yes" if trusts_certificate else "no",
            "Trusted_Connection": None if has_login else "yes",
            "APP": "packtrain",
            **{key: string_settings.get(name) for name, key in ODBC_KEY_BY_SETTING.items()},
        }

    def _get_login_timeout(self) -> float:
        string_settings = parse_sql_server_settings(self.connection_string or "")
        timeout = string_settings.get("connect_timeout")
        if timeout is None or "connect_timeout" in self.model_fields_set:
            return self.connect_timeout
        return int(timeout) or _MAX_LOGIN_TIMEOUT


def _format_attribute(key: str, value: str) -> str:
    if not re.fullmatch(r"\w[\w .-]*", key):
        raise ValueError("an ODBC attribute's name may contain only letters, digits and spaces")
    if "\0" in value:
        raise ValueError(f"the ODBC attribute '{key}' contains a NUL character")
    # Braces are used only where required, since not every driver accepts them for every key.
    if re.fullmatch(r"[\w.,:/\\@-]*", value):
        return f"{key}={value}"
    return f"{key}={{{value.replace('}', '}}')}}}"
