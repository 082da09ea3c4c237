"""Translates the connection managers of database, SMTP and FTP servers into connections."""

import re
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import quote

from packtrain_sql.odbc.connection_strings import parse_pairs, parse_sql_server_settings
from packtrain_ssis.control_flow.declarations import declare_secret, ignore_identity
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import DATABASE_KINDS, TranslationContext
from packtrain_ssis.translation.diagnostics import ConnectionManager
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    concatenate,
    create_expression,
    format_operand,
    omit_defaults,
)

SERVER_KINDS = (*DATABASE_KINDS, "SMTP", "FTP")
_SUPPORTED_PROVIDER = re.compile(
    r"(?i)(System|Microsoft)\.Data\.(SqlClient|OleDb|Odbc)\.|SQL$|OLEDB$|ODBC$|$"
)
_THIRD_PARTY_PROVIDER = re.compile(
    r"(?i)(?:^|;)\s*Provider\s*=\s*(?!SQLOLEDB|SQLNCLI|MSOLEDBSQL)([\w.]+)"
)
_NON_RELATIONAL_PROVIDER = re.compile(r"(?i)Microsoft\.(ACE|Jet)\.|MSOLAP|SSISOLEDB|ADsDSOObject")
_MAIL_KEYS = {"smtpserver", "usewindowsauthentication", "enablessl", "timeout"}
_TUNING_PROPERTIES = ("ConnectRetryCount", "ConnectRetryInterval", "SupportsDTCTransactions")
_OVERRIDES = {"server": "ServerName", "database": "InitialCatalog", "user": "UserName"}


def index_managers(nodes: Iterable[Node], *, is_shared: bool) -> dict[str, ConnectionManager]:
    """Return the managers in `nodes` by name, refId and id. `is_shared` is true for a project's."""
    index: dict[str, ConnectionManager] = {}
    for node in nodes:
        name = node.require("ObjectName")
        kind = node.get("CreationName").partition(":")[0]
        manager = ConnectionManager(name, kind.upper(), node, is_shared)
        owner = "Project" if is_shared else "Package"
        keys = (name, f"{owner}.ConnectionManagers[{name}]", node.get("DTSID").upper())
        index |= dict.fromkeys(filter(None, keys), manager)
    return index


def read_manager(manager: ConnectionManager, context: TranslationContext) -> RawSettings | None:
    """Return the connection settings for `manager`, or None if it does not connect to a server.

    The settings of other kinds of manager are read by the tasks and components that use them.
    """
    node = manager.node
    ignore_identity(node, "DataSourceID", "FileUsageType", *_TUNING_PROPERTIES)
    is_delayed = context.get_flag(node, "DelayValidation")
    reject_azure_flags(manager.data, "ConnectByProxy", "ConnectUsingManagedIdentity")
    if manager.kind == "FILE":
        manager.data.ignore("FileUsageType")
    if manager.kind not in SERVER_KINDS:
        return None
    settings = _READERS.get(manager.kind, _read_database)(manager, context)
    # A connection that depends on a variable cannot be validated before the run.
    is_delayed |= any("User::" in str(setting) for setting in settings.values())
    return omit_defaults({**settings, "delay_validation": is_delayed}, delay_validation=False)


def reject_azure_flags(data: Node, *flags: str) -> None:
    """Raise `UnsupportedError` if `data` enables any of `flags`, which require Azure."""
    for name in flags:
        if data.get_flag(name):
            raise UnsupportedError(
                f"unsupported property {name}", "it requires Azure", data.location
            )


def _get_dotnet_provider(manager: ConnectionManager) -> str:
    return manager.node.get("CreationName").partition(":")[2].partition(",")[0].strip()


def is_sql_client(manager: ConnectionManager) -> bool:
    """Return whether `manager` uses ADO.NET's SqlClient, whose parameter markers are named.

    ADO.NET's other providers use `?`, as OLE DB and ODBC do.
    """
    return manager.kind == "ADO.NET" and not re.search(
        "(?i)odbc|oledb", _get_dotnet_provider(manager)
    )


def _read_database(manager: ConnectionManager, context: TranslationContext) -> RawSettings:
    node = manager.node
    data = manager.data
    provider = _get_dotnet_provider(manager)
    data.ignore(*_TUNING_PROPERTIES)
    retain = context.get_constant(node, "RetainSameConnection", data.get("Retain", "False"))
    text = context.get_connection_string(manager)
    saved_text = text if isinstance(text, str) else data.get("ConnectionString")
    if match := _THIRD_PARTY_PROVIDER.search(saved_text):
        provider = match[1]
    is_odbc = manager.kind == "ODBC" or "odbc" in provider.casefold()
    # These overrides cannot be applied to ODBC, where each driver has different keys for them.
    has_odbc_overrides = is_odbc and any(
        context.get_setting(node, name) for name in ("ServerName", "InitialCatalog")
    )
    if _SUPPORTED_PROVIDER.match(provider) and not has_odbc_overrides:
        saved = _parse_connection_string(saved_text, is_odbc, node)
        settings = _read_as_saved(manager, text, saved, is_odbc, context)
    else:
        settings = _read_as_odbc_parameter(manager, provider or "ODBC", text, context)
    is_retained = node.parse_flag("RetainSameConnection", retain)
    return omit_defaults({**settings, "retain": is_retained}, retain=False)


def _read_as_odbc_parameter(
    manager: ConnectionManager, provider: str, text: Setting, context: TranslationContext
) -> RawSettings:
    """Replace a third-party `provider` with an ODBC connection string that the user supplies."""
    node = manager.node
    parts = [text, *(context.get_setting(node, name) for name in _OVERRIDES.values())]
    if _NON_RELATIONAL_PROVIDER.match(provider):
        raise UnsupportedError("unsupported database provider", provider, node.location)
    if any(map(context.may_change, parts)):
        reason = f"{provider}, with a server or login that depends on a variable"
        raise UnsupportedError("unsupported database provider", reason, node.location)
    manager.data.ignore("Password", "EncryptedData", "Property")
    node.ignore_properties("Password")
    context.warn(
        f"'{manager.name}' ({provider}) must be given a whole ODBC connection string", node
    )
    return {
        "url": "odbc://",
        "connection_string": _declare_manager_secret(manager, "ConnectionString", context),
    }


def _read_as_saved(
    manager: ConnectionManager,
    text: Setting,
    saved: Mapping[str, str],
    is_odbc: bool,
    context: TranslationContext,
) -> RawSettings:
    """Return the connection for the connection string `text`, whose parsed keys are `saved`."""
    node = manager.node
    data = manager.data
    overrides = {key: context.get_setting(node, name) for key, name in _OVERRIDES.items()}
    has_login = bool(overrides["user"] or {"user", "uid"} & saved.keys())
    lacks_password = has_login and not {"password", "pwd"} & saved.keys()
    is_required = lacks_password and isinstance(text, str) and "integrated_security" not in saved
    password = _read_password(
        manager, context, data, "Password", is_required, may_be_required=lacks_password
    )
    return {
        "url": "odbc://" if is_odbc else "mssql://",
        "connection_string": text,
        **{key: value for key, value in overrides.items() if value},
        "password": password,
    }


def _parse_connection_string(text: str, is_odbc: bool, node: Node) -> Mapping[str, str]:
    try:
        if is_odbc:
            return {key.casefold(): value for key, value in parse_pairs(text)}
        return {
            key: value for key, value in parse_sql_server_settings(text).items() if value != "no"
        }
    except ValueError as error:
        raise UnsupportedError("unsupported connection string", str(error), node.location) from None


def _read_password(
    manager: ConnectionManager,
    context: TranslationContext,
    data: Node,
    name: str,
    is_required: bool,
    may_be_required: bool,
) -> Setting | None:
    """Return the password property `name`: an expression, an override or a secret parameter.

    Return None if `data` has no saved password and `may_be_required` is false.
    """
    saved_nodes = [
        node for node in data.nodes if node.tag in ("Password", "EncryptedData", "Property")
    ]
    for node in saved_nodes:
        node.ignore_all()
    if password := context.get_setting(manager.node, name):
        return password
    if saved_nodes or may_be_required:
        return _declare_manager_secret(manager, name, context, is_required)
    return None


def _declare_manager_secret(
    manager: ConnectionManager, name: str, context: TranslationContext, is_required: bool = True
) -> Setting:
    """Declare a secret parameter for the property `name`, and return a reference to it."""
    parameter = get_manager_parameter_name(manager.name, name)
    owner = "$Project" if manager.is_shared else "$Package"
    context.diagnostics.parameters[f"{owner}::{parameter}"] = declare_secret(
        parameter, is_required=is_required
    )
    return create_expression(f"@[{owner}::{parameter}]")


def get_manager_parameter_name(manager: str, name: str) -> str:
    """Return the name of the parameter for the property `name` of the connection `manager`."""
    return f"CM.{manager}.{name}".replace("[", "(").replace("]", ")")


def _read_smtp(manager: ConnectionManager, context: TranslationContext) -> RawSettings:
    node = manager.node
    text = context.get_connection_string(manager)
    server: Setting
    tls: Setting
    if isinstance(text, str):
        if "=" not in text:
            text = f"SmtpServer={text}"
        saved = _parse_connection_string(text, is_odbc=True, node=node)
        if unknown_keys := saved.keys() - _MAIL_KEYS:
            raise UnsupportedError(
                "unsupported connection string", unknown_keys.pop(), node.location
            )
        server = saved.get("smtpserver", "")
        uses_ssl = context.get_constant(node, "EnableSsl", saved.get("enablessl", "False"))
        tls = "starttls" if node.parse_flag("EnableSsl", uses_ssl) else "none"
        windows_authentication = saved.get("usewindowsauthentication", "")
        if context.get_constant(
            node, "UseWindowsAuthentication", windows_authentication
        ).casefold() in ("true", "-1"):
            context.warn(f"'{manager.name}' sends mail without logging in as a Windows user", node)
    else:
        first_pair = f'TOKEN({format_operand(text)}, ";", 1)'
        server = create_expression(f'TOKEN({first_pair}, "=", TOKENCOUNT({first_pair}, "="))')
        uses_ssl = f'FINDSTRING(UPPER({format_operand(text)}), "ENABLESSL=TRUE", 1) > 0'
        tls = create_expression(f'{uses_ssl} ? "starttls" : "none"')
    server = context.get_setting(node, "SmtpServer", server)
    node.ignore_properties("Timeout")
    # SSIS uses port 25 even with TLS.
    has_port = ":" in str(server).replace("::", "")
    port = ":25" if tls != "none" and not has_port else ""
    return {"url": concatenate("smtp://", server, port), "tls": tls}


def _read_ftp(manager: ConnectionManager, context: TranslationContext) -> RawSettings:
    node = manager.node
    data = manager.data.require_child("FtpConnection")
    manager.data.ignore("ConnectionString")  # It duplicates the server and port.
    data.ignore("ChunkSize", "Retries", "UsePassiveMode")
    node.ignore_properties("ChunkSize", "Retries", "UsePassiveMode", "Timeout")
    server = context.get_setting(node, "ServerName", data.get("ServerName"))
    port = context.get_setting(node, "ServerPort", data.get("ServerPort", "21"))
    if not isinstance(port, str):
        port = create_expression(f"(DT_WSTR, 5){format_operand(port)}")
    address = concatenate(server, ":", port)
    user = context.get_setting(node, "ServerUserName", data.get("ServerUserName"))
    has_login = user not in ("", "anonymous")
    if isinstance(user, str):
        user = quote(user, safe="")
    else:
        user = create_expression(f'REPLACE({format_operand(user)}, "@", "%40")')
    login = (user, "@") if has_login else ()
    url = concatenate("ftp://", *login, context.get_setting(node, "ConnectionString", address))
    password = _read_password(
        manager, context, data, "ServerPassword", is_required=has_login, may_be_required=has_login
    )
    timeout = data.get_integer("TimeOut") or data.get_integer("Timeout") or None
    return omit_defaults({"url": url, "password": password, "timeout": timeout})


_READERS: Mapping[str, Callable[[ConnectionManager, TranslationContext], RawSettings]] = {
    "SMTP": _read_smtp,
    "FTP": _read_ftp,
}
