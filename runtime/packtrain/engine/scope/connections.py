"""Resolving the name of a connection in a frame."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from packtrain.contracts import Database
from packtrain.engine.frame import Frame
from packtrain.engine.resources.session_pool import ResolvedConnection
from packtrain.engine.scope import evaluation
from packtrain.engine.values.secret_registry import PASSWORD_BEARING_SETTINGS
from packtrain.errors import TaskError, format_unknown_name
from packtrain.model import ConnectionDefinition
from packtrain.model.base.template import iter_deferred

_TRANSLATION_PREFIX = "tsql+"


class _Declaration(NamedTuple):
    definition: ConnectionDefinition | None
    """None for a connection that only an override defines."""
    scope: Frame
    """The frame in which its expressions are evaluated."""


async def resolve_connection(frame: Frame, name: str) -> ResolvedConnection:
    """Return the connection `name` as `frame` sees it, without connecting.

    Its expressions are evaluated at every call, so a connection can follow a loop's variable.
    """
    cache = frame.run.session_pool.constant_connections
    declaration = _find_declaration(frame, name)
    project = declaration.scope.package.project
    key = (name, id(declaration.definition), id(project))
    if key in cache:
        return cache[key][0]
    definition = _apply_overrides(frame, name, declaration)
    resolved = await _build_connection(name, definition, declaration.scope)
    if not any(iter_deferred(definition.settings)):
        cache[key] = (resolved, (declaration.definition, project))
    return resolved


def get_connection_definition(frame: Frame, name: str) -> ConnectionDefinition:
    """Return the definition of the connection `name` in `frame`, with the run's overrides."""
    return _apply_overrides(frame, name, _find_declaration(frame, name))


def iterate_connections(frame: Frame) -> Iterator[tuple[str, ConnectionDefinition]]:
    """Yield the name and definition of each connection that is declared for `frame`."""
    for definitions, _ in _iterate_scopes(frame):
        yield from definitions.items()


@contextmanager
def wrap_connection_errors(frame: Frame, resolved: ResolvedConnection) -> Iterator[None]:
    """Add the name of `resolved`, and a hint on its password, to a server's `TaskError`."""
    try:
        yield
    except TaskError as error:
        if is_server(resolved):
            hint = _get_password_hint(frame, resolved)
            error.args = (f"connection '{resolved.name}': {error}{hint}",)
        raise


def is_server(resolved: ResolvedConnection) -> bool:
    """Return False for a database in a file, and True for any other connection."""
    connection = resolved.connection
    return not (isinstance(connection, Database) and connection.writer_lock(resolved.directory))


def get_scheme(url: str) -> str:
    """Return the scheme of `url`, which selects the connection type."""
    if "://" not in url:
        raise TaskError("expected a URL such as sqlite:///warehouse.db")
    return urlsplit(url.partition("://")[0] + ":").scheme


def _iterate_scopes(
    frame: Frame | None,
) -> Iterator[tuple[Mapping[str, ConnectionDefinition], Frame]]:
    """Yield the connections of the package, of its project, and then those of its callers."""
    while frame:
        package = frame.package
        yield package.definition.connections, frame
        yield package.project.connections, package.project_frame
        frame = package.caller


def _find_declaration(frame: Frame, name: str) -> _Declaration:
    for definitions, scope in _iterate_scopes(frame):
        if name in definitions:
            return _Declaration(definitions[name], scope)
    return _Declaration(None, frame.run.root.package.project_frame)


def _apply_overrides(frame: Frame, name: str, declaration: _Declaration) -> ConnectionDefinition:
    """Apply the override of the environment, and then that of the request."""
    definition = declaration.definition
    environment = frame.run.get_environment(declaration.scope.package.project)
    environment_overrides = environment.connections if environment else {}
    for overrides in (environment_overrides, frame.run.options.connections):
        override = overrides.get(name)
        if override:
            definition = definition.apply_override(override) if definition else override
    if definition is None:
        raise TaskError(format_unknown_name("connection", name, dict(iterate_connections(frame))))
    return definition


async def _build_connection(
    name: str, definition: ConnectionDefinition, scope: Frame
) -> ResolvedConnection:
    run = scope.run
    settings = (await evaluation.evaluate_tree(scope, definition.settings)).content
    run.secrets.add(settings.get("password"))
    run.secrets.add_from_connection(settings)
    url = str(settings["url"])
    try:
        if run.options.translate_sql and await _can_translate(scope, url):
            url = _TRANSLATION_PREFIX + url
            settings["url"] = url
        connection_type = await run.library.load_connection_type(get_scheme(url))
        for key, field in connection_type.model_fields.items():
            is_secret = not field.repr and key not in PASSWORD_BEARING_SETTINGS
            if is_secret:
                run.secrets.add(settings.get(field.alias or key))
        connection = evaluation.build_settings(connection_type, settings)
    except TaskError as error:
        raise TaskError(f"connection '{name}': {error}") from None
    directory = scope.package.project.folder
    return ResolvedConnection(name, connection, directory, settings, definition.retain)


async def _can_translate(frame: Frame, url: str) -> bool:
    """Return whether a plugin translates T-SQL for the database at `url`."""
    try:
        await frame.run.library.load_connection_type(_TRANSLATION_PREFIX + get_scheme(url))
    except TaskError:
        return False
    return True


def _get_password_hint(frame: Frame, resolved: ResolvedConnection) -> str:
    password = resolved.settings.get("password", "")
    parameters = {**frame.package.project.parameters, **frame.package.definition.parameters}
    if isinstance(password, str) and password.startswith("@") and password[1:] in parameters:
        return "; its password is plain text, so to read a parameter write {expr: ...}"
    unset_names = [
        parameter.env
        for parameter in parameters.values()
        if parameter.env and parameter.sensitive and not parameter.is_in_environment
    ]
    if password is None and unset_names:
        return f"; its password has no value, and the environment lacks {', '.join(unset_names)}"
    return ""
