"""Rewrites a package or project for a trial run, which contacts no server and starts no program."""

from collections.abc import Iterator

from packtrain import DefinitionError
from packtrain.errors import Problem
from packtrain.model.base.source_location import LocatedDict, SourceLocation
from packtrain_ssis.translation.output_values import (
    RawSettings,
    copy_settings,
    iterate_children,
    iterate_executables,
)
lazy from packtrain_ssis.tsql import refusal_of

_SKIPPED_TASK_MESSAGES = {
    "process": "no program is started",
    "ssis.dtexec": "no program is started",
    "mail": "no mail is sent",
    "transfer": "no FTP server is contacted",
    "ssis.configure": "no configuration table is read",
}
_DATABASE_URLS = ("mssql://", "odbc://")


def confine_settings(raw_settings: RawSettings, database: str) -> RawSettings:
    """Return a copy of `raw_settings` that uses the SQLite file `database` for every database.

    Tasks with external effects are replaced. Raise `DefinitionError` if SQL cannot be translated.
    """
    problems = list(find_untranslatable_sql(raw_settings, "sqlite"))
    if problems:
        raise DefinitionError(problems)
    result: RawSettings = copy_settings(raw_settings)
    result.pop("checkpoint", None)
    result["connections"] = {
        name: {"url": f"tsql+sqlite:///{database}", "retain": settings.get("retain", False)}
        for name, settings in raw_settings.get("connections", {}).items()
        if settings["url"] in _DATABASE_URLS
    }
    for parameter in result.get("parameters", {}).values():
        if isinstance(parameter, dict):  # A trial run logs in nowhere, so it needs no secret.
            parameter["required"] = False
    for task in iterate_executables(result):
        for key in _SKIPPED_TASK_MESSAGES.keys() & task.keys():
            del task[key]
            task["log"] = {
                "level": "warning",
                "message": f"{_SKIPPED_TASK_MESSAGES[key]} in a trial run",
            }
        if task.pop("ssis.fetch", None):
            task["fail"] = "a package in msdb cannot be fetched in a trial run"
        task.get("package", {}).pop("executor", None)
    return result


def find_untranslatable_sql(
    raw_settings: RawSettings, dialect: str, path: str = ""
) -> Iterator[Problem]:
    """Yield a problem for each SQL task in `raw_settings` that cannot be translated to `dialect`.

    `path` is the task path of `raw_settings`. Only constant queries are checked.
    """
    query = raw_settings.get("sql", {}).get("query")
    reason = refusal_of(query, dialect) if isinstance(query, str) else None
    if reason:
        location = raw_settings.place if isinstance(raw_settings, LocatedDict) else SourceLocation()
        yield Problem(message=reason, path=path, file=location.file, line=location.line)
    for name, child in iterate_children(raw_settings):
        yield from find_untranslatable_sql(child, dialect, f"{path}/{name}".lstrip("/"))
