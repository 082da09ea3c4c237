"""Click decorators for the arguments and options that several commands take."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import wraps
from pathlib import Path
from typing import Any

import click

from packtrain.loading import project_files
from packtrain.model.base.field_types import to_seconds
from packtrain.runtime.target_selection import get_deployed_name


def parse_pairs(
    ctx: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    """Parse the `NAME=VALUE` arguments of a repeatable `option`."""
    values_by_name = {}
    for pair in pairs:
        if "=" not in pair[1:]:
            raise click.BadParameter(f"write it as {option.metavar}")
        name, _, value = pair.partition("=")
        values_by_name[name.strip()] = value
    return values_by_name


class _MappedPath(click.types.StringParamType):
    envvar_list_splitter = "|"  # a Windows path cannot contain it


def run_async[**P, T](function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make the async `function` synchronous: each call runs it on a new event loop."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return asyncio.run(function(*args, **kwargs))

    return run


def combine[F: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return a decorator that is equivalent to stacking `decorators` from top to bottom."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _resolve_bare_name(command: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a project, pass a `target` that is not a path as the `name` of a job or package."""

    @wraps(command)
    def invoke(target: str, name: str | None, **arguments: Any) -> Any:
        if not name and _is_bare_name(target):
            enclosing_directories = [Path.cwd(), *Path.cwd().parents]
            candidates = [Path(target), *enclosing_directories]
            project_directory = next(filter(project_files.find_project_file, candidates), None)
            if project_directory in enclosing_directories:
                return command(target=str(project_directory), name=target, **arguments)
        return command(target=target, name=name, **arguments)

    return invoke


def _is_bare_name(target: str) -> bool:
    path = Path(target.removeprefix(f"{project_files.PACKAGES}/"))
    if path.name != str(path) or path.suffix.lower() in project_files.YAML_SUFFIXES:
        return False
    return not get_deployed_name(target) and not Path(target).is_file()


target = combine(
    click.argument("target", default="."),
    click.argument("name", required=False),
    _resolve_bare_name,
)
parameters = click.option(
    "-p",
    "--parameter",
    "parameters",
    multiple=True,
    callback=parse_pairs,
    metavar="NAME=VALUE",
    help="Set a parameter of the package or the project, or a variable of the package.",
)
connections = combine(
    click.option(
        "--connection",
        "connections",
        multiple=True,
        callback=parse_pairs,
        metavar="NAME=URL",
        help="Point a connection elsewhere.",
    ),
    click.option("--translate-sql", is_flag=True, help="Translate T-SQL for other databases."),
)
map_paths = click.option(
    "--map-path",
    "map_paths",
    multiple=True,
    type=_MappedPath(),
    envvar="PACKTRAIN_MAP_PATH",
    callback=parse_pairs,
    metavar="FROM=TO",
    help="Find paths that start with FROM in the directory TO.",
)
overrides = combine(
    parameters,
    click.option("--env", metavar="NAME", help="Use one of the project's environments."),
    connections,
    map_paths,
    click.option("--warn-as-error", is_flag=True, help="Treat validation warnings as errors."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
state = click.option(
    "--state",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="PACKTRAIN_STATE",
    help="The state file.  [default: .packtrain/state.db in the project]",
)
limit = click.option("--limit", default=20, type=click.IntRange(1), show_default=True)
listing = combine(
    click.argument("directory", metavar="[DIR]", required=False, type=click.Path(exists=True)),
    limit,
    state,
    as_json,
)
keep_history = click.option(
    "--keep-history",
    default="90d",
    envvar="PACKTRAIN_KEEP_HISTORY",
    type=to_seconds,
    metavar="DURATION",
    help="How long to keep finished runs.",
    show_default=True,
)
