"""Parsing of OLE DB, ADO.NET and ODBC connection strings."""

import re
from collections.abc import Iterator

_BRACED = r"\{(?:[^}]|\}\})*+\}"
_QUOTED = rf"""{_BRACED}|"(?:[^"]|"")*+"|'(?:[^']|'')*+'"""
_PROVIDER = re.compile(r"(SQLOLEDB|SQLNCLI\d*|MSOLEDBSQL\d*)(\.\d+)?", re.IGNORECASE)

# Keys are compared in lower case, without spaces and underscores.
_ALIASES_BY_SETTING = {
    "provider": "provider",
    "server": "datasource server address addr networkaddress",
    "database": "initialcatalog database",
    "user": "userid uid user",
    "password": "password pwd",
    "integrated_security": "integratedsecurity trustedconnection",
    "encrypt": "encrypt useencryptionfordata",
    "trust_server_certificate": "trustservercertificate",
    "host_name_in_certificate": "hostnameincertificate",
    "connect_timeout": "connecttimeout connectiontimeout timeout",
    "application_intent": "applicationintent",
    "authentication": "authentication",
    "multi_subnet_failover": "multisubnetfailover",
    "failover_partner": "failoverpartner",
    "server_spn": "serverspn",
    "language": "language currentlanguage",
    "column_encryption": "columnencryptionsetting columnencryption",
}
_SETTING_BY_ALIAS = {
    alias: name for name, aliases in _ALIASES_BY_SETTING.items() for alias in aliases.split()
}
_IGNORED_KEY = re.compile(
    "app(licationname)?|autotranslate|persistsecurityinfo|workstationid|wsid|packetsize"
    "|pooling|(min|max)poolsize|poolblockingperiod|connection(lifetime|reset)|loadbalancetimeout"
    "|multipleactiveresultsets|mars(connection|conn)|oledbservices|useprocedureforprepare"
    "|tagwithcolumncollationwhenpossible|datatypecompatibility|typesystemversion|enlist"
    "|(general|command)timeout|connectretry(count|interval)|asynchronousprocessing|async"
    "|net(work(library)?)?|transparentnetworkipresolution|usefmtonly"
)
_UNSET_IF_FALSE = ("userinstance", "contextconnection", "replication")
_YES_OR_NO = {"true": "yes", "yes": "yes", "false": "no", "no": "no"}
_VALUES_BY_SETTING = {
    "integrated_security": {**_YES_OR_NO, "sspi": "yes"},
    "encrypt": {**_YES_OR_NO, "mandatory": "yes", "optional": "no", "strict": "strict"},
    "trust_server_certificate": _YES_OR_NO,
    "multi_subnet_failover": _YES_OR_NO,
    "application_intent": {"readonly": "ReadOnly", "readwrite": "ReadWrite"},
    "authentication": {
        "sqlpassword": "SqlPassword",
        "activedirectorypassword": "ActiveDirectoryPassword",
        "activedirectoryintegrated": "ActiveDirectoryIntegrated",
        "activedirectoryserviceprincipal": "ActiveDirectoryServicePrincipal",
        "activedirectorymsi": "ActiveDirectoryMsi",
        "activedirectorymanagedidentity": "ActiveDirectoryMsi",
    },
}
ODBC_KEY_BY_SETTING = {
    "user": "UID",
    "password": "PWD",
    "authentication": "Authentication",
    "application_intent": "ApplicationIntent",
    "multi_subnet_failover": "MultiSubnetFailover",
    "failover_partner": "Failover_Partner",
    "host_name_in_certificate": "HostnameInCertificate",
    "server_spn": "ServerSPN",
    "language": "Language",
    "column_encryption": "ColumnEncryption",
}
"""The ODBC driver's key for each setting whose value is passed to it unchanged."""


def parse_pairs(text: str, quoted: str = _QUOTED) -> Iterator[tuple[str, str]]:
    """Yield the keys and values of the connection string `text`. `quoted` matches a quoted value.

    The `ValueError` for invalid syntax quotes no part of `text`, which may contain a password.
    """
    pair_pattern = re.compile(rf"([^=;]+)=\s*+(?:({quoted})\s*+|(?!\{{)([^;]*+))(?:;[\s;]*+|\Z)")
    text = text.lstrip("; \t\r\n")
    position = 0
    pair_number = 1
    while position < len(text):
        match = pair_pattern.match(text, position)
        if not match:
            raise ValueError(
                f"part {pair_number} of the connection string is not key=value; "
                "put a value that contains ';' in braces"
            )
        key, quoted_value, unquoted_value = match.groups()
        if quoted_value:
            closing_quote = quoted_value[-1]
            value = quoted_value[1:-1].replace(closing_quote * 2, closing_quote)
        else:
            value = unquoted_value.strip()
        yield key.strip(), value
        position = match.end()
        pair_number += 1


def parse_odbc_attributes(text: str) -> dict[str, str]:
    """Parse the ODBC connection string `text`. The first occurrence of a key wins, as in ODBC."""
    attributes: dict[str, tuple[str, str]] = {}
    for key, value in parse_pairs(text, _BRACED):
        attributes.setdefault(key.upper(), (key, value))
    return dict(attributes.values())


def parse_sql_server_settings(text: str) -> dict[str, str]:
    """Parse the OLE DB or ADO.NET string `text` into the settings of `_ALIASES_BY_SETTING`.

    A flag is `yes` or `no`. Raise `ValueError` for an unsupported provider, key or value.
    """
    raw_pairs = list(parse_pairs(text))
    for key, value in raw_pairs:
        if _normalize_keyword(key) == "provider" and not _PROVIDER.fullmatch(value):
            raise ValueError(f"the provider '{value}' is not SQL Server's; use an odbc connection")
    settings = {}
    for key, value in raw_pairs:
        alias = _normalize_keyword(key)
        is_unset = not value or (alias in _UNSET_IF_FALSE and value.lower() in ("false", "no"))
        if is_unset or _IGNORED_KEY.fullmatch(alias):
            continue
        if alias not in _SETTING_BY_ALIAS:
            raise ValueError(f"the connection string's key '{key}' is not supported")
        settings[_SETTING_BY_ALIAS[alias]] = _parse_value(_SETTING_BY_ALIAS[alias], key, value)
    if settings.get("integrated_security") == "yes":  # it takes precedence over a login
        settings.pop("user", None)
        settings.pop("password", None)
    return settings


def _normalize_keyword(text: str) -> str:
    return re.sub(r"[\s_]", "", text.lower())


def _parse_value(name: str, key: str, value: str) -> str:
    """Return the canonical `value` of the setting `name`, which the string calls `key`."""
    if name == "connect_timeout" and not value.isdecimal():
        raise ValueError(f"the connection string's '{key}' must be a number of seconds")
    if name not in _VALUES_BY_SETTING:
        return value
    if _normalize_keyword(value) not in _VALUES_BY_SETTING[name]:
        raise ValueError(f"the connection string's '{key}={value}' is not supported")
    return _VALUES_BY_SETTING[name][_normalize_keyword(value)]


def normalize_server(server: str) -> str:
    """Return `server` in a form that the ODBC driver accepts on every operating system."""
    if server.lower().startswith("(localdb)"):
        raise ValueError("LocalDB runs only beside Visual Studio on Windows; give a 'server'")
    return re.sub(r"(?i)^(tcp:)?\s*(?:\.|\(local\))(?=$|[\\,])", r"\1localhost", server.strip())
