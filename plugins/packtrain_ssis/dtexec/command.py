"""The `dtexec` command: resolves the package, runs it, and exits with dtexec's exit codes."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import click

from packtrain import (
    DefinitionError,
    NotFoundError,
    Package,
    PacktrainError,
    Result,
    Runtime,
)
from packtrain.cli import options, output, state_paths
from packtrain.cli.attending import run_in_foreground
from packtrain.model.base.source_location import SourceLocation
from packtrain.model.path_mapping import PathResolver
from packtrain_ssis.control_flow.property_paths import BadPathError
from packtrain_ssis.dtexec.arguments import (
    UsageError,
    is_help_requested,
    read_options,
    takes_secret,
)
from packtrain_ssis.dtexec.console import Console, Reporting
from packtrain_ssis.dtexec.options import NO_CHECKPOINTS, DtexecOptions
from packtrain_ssis.dtexec.task import get_inherited_redirection
from packtrain_ssis.formats import (
    FormatOptions,
    PackageLoader,
    find_project,
    make_paths_absolute,
    raise_as_definition_error,
    translate_reachable,
)

FAILED = 1
NOT_FOUND = 4
NOT_LOADED = 5
BAD_USAGE = 6
_CATALOG_PATH = re.compile(r"\\?[^\\]+\\[^\\]+\\([^\\]+)\\([^\\]+?)(?:\.dtsx)?", re.IGNORECASE)
_VARIABLE_PATH = re.compile(
    r"(?i)\\Package\.Variables\[([^\]]+)\](?:\.Value|\.Properties\[Value\])?"
)
_VERSION_ATTRIBUTES = ("VersionMajor", "VersionMinor", "VersionBuild")


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the `--` options in `args` with click, and leave the rest as arguments."""
        valued_options = {
            option
            for parameter in self.params
            for option in parameter.opts
            if not getattr(parameter, "is_flag", True)
        }
        click_arguments: list[str] = []
        dtexec_arguments: list[str] = []
        words = iter(args)
        for word in words:
            is_secret = bool(dtexec_arguments) and takes_secret(dtexec_arguments[-1])
            if is_secret or not word.startswith("--"):
                dtexec_arguments.append(word)
                continue
            click_arguments.append(word)
            if word in valued_options:
                click_arguments.append(next(words, ""))
        try:
            return super().parse_args(ctx, [*click_arguments, "--", *dtexec_arguments])
        except click.UsageError as error:
            error.exit_code = BAD_USAGE  # type: ignore[misc]
            raise


@click.command(cls=_Command)
@click.argument("arguments", nargs=-1)
@options.connections
@options.map_paths
@options.state
def dtexec(arguments: tuple[str, ...], state: Path | None, **request: Any) -> None:
    r"""Run an SSIS package with dtexec's own options.

    \b
    packtrain dtexec /File Load.dtsx /Set '\Package.Variables[User::Day].Value;2027-01-31'
    """
    ctx = click.get_current_context()
    if is_help_requested(arguments):
        output.print_line(ctx.get_help())
        ctx.exit()
    console = Console(Reporting())
    locate = PathResolver(Path.cwd(), request["map_paths"], windows_paths=True).locate
    try:
        dtexec_options = DtexecOptions.parse(read_options(arguments, locate), locate)
        console = Console(dtexec_options.reporting)
        console.print_line("packtrain Execute Package Utility\n")
        for warning in dtexec_options.warnings:
            console.report("Warning", "DTExec", warning)
        _execute(dtexec_options, console, state, request)
    except (PacktrainError, OSError) as error:
        reasons = error.problems if isinstance(error, DefinitionError) else [error]
        for reason in reasons:
            Console(Reporting()).report("Error", "DTExec", str(reason))
        exit_code = _get_exit_code(error)
        console.print_summary("failed" if exit_code == FAILED else None)
        ctx.exit(exit_code)


def _get_exit_code(error: Exception) -> int:
    if isinstance(error, UsageError | BadPathError | OSError):
        return BAD_USAGE
    if isinstance(error, NotFoundError):
        return NOT_FOUND
    if isinstance(error, DefinitionError | _VerificationError):
        return NOT_LOADED
    return FAILED


class _VerificationError(PacktrainError):
    """The package does not have the version or id that a `/Verify...` option requires."""


def _execute(
    dtexec_options: DtexecOptions, console: Console, state: Path | None, request: dict[str, Any]
) -> None:
    """Run or validate the selected package. `request` contains the keywords for `Runtime.run`."""
    target: str | Path
    name = None
    inherited = get_inherited_redirection()
    request["warn_as_error"] = dtexec_options.warn_as_error
    request["translate_sql"] |= inherited["translate_sql"]
    explicit_names = set(request["connections"])
    request["connections"] = inherited["connections"] | request["connections"]
    if path := dtexec_options.values.get("isserver"):
        target, name, request["parameters"] = _resolve_catalog_target(path, dtexec_options)
        for manager, settings in dtexec_options.connections.items():
            request["connections"].setdefault(manager, {"url": "mssql://", **settings})
        _, state = state_paths.find_run_and_state_file(None, state)
    else:
        target = _resolve_package_file(dtexec_options, request)
        format_options = FormatOptions(
            package=_check_package(target, dtexec_options, request),
            overrides=list(map(list, dtexec_options.overrides)),
        )
        request["format_options"] = {"ssis": format_options}
        if inherited["connections"]:  # A run rejects an override of an unused connection.
            project, _ = find_project(target, make_paths_absolute(request["map_paths"]))
            packages = translate_reachable(project, format_options["package"])
            used_names = explicit_names.union(
                *(package.diagnostics.managers for package in packages)
            )
            request["connections"] = {
                key: settings
                for key, settings in request["connections"].items()
                if key in used_names
            }
        state = state or state_paths.prepare_state_file(target)
    if dtexec_options.validate_only:
        exit_code = asyncio.run(_validate(target, name, state, console, request))
        click.get_current_context().exit(exit_code)

    async def run_once(runtime: Runtime, **run_options: Any) -> AsyncIterator[Result]:
        yield await runtime.run(target, name, **run_options)

    run_in_foreground(run_once, state, renderer=console, **request)


def _resolve_catalog_target(
    path: str, dtexec_options: DtexecOptions
) -> tuple[str, str, dict[str, str]]:
    """Return the target, package and parameters for the `/ISServer` `path`.

    The target is the converted project that is deployed to the catalog under the same name.
    """
    match = _CATALOG_PATH.fullmatch(path)
    if not match:
        raise UsageError(r"/ISServer takes \SSISDB\folder\project\package.dtsx")
    parameters = dict(dtexec_options.parameters)
    for target, value in dtexec_options.overrides:
        if target and target.casefold().startswith("$sensitive::"):
            hint = "declare the variable with sensitive: true, and leave that out"
            raise UsageError(f"$Sensitive:: would not keep the value out of history; {hint}")
        if target and (variable := _VARIABLE_PATH.fullmatch(target)):
            parameters[variable[1]] = value
        elif (target, value) not in NO_CHECKPOINTS:
            description = target or "a configuration file"
            raise UsageError(
                f"with /ISServer only the package's variables can be set, not {description}"
            )
    return f"catalog:{match[1]}", f"packages/{match[2]}", parameters


def _resolve_package_file(dtexec_options: DtexecOptions, request: dict[str, Any]) -> Path:
    """Return the file for `/File` or `/Project`. For `/SQL` and `/DTS`, fetch it from msdb."""
    values = dtexec_options.values
    if path := values.get("file") or values.get("project"):
        return dtexec_options.locate(path).resolve()
    msdb_path = values.get("sql") or values.get("dts", "")
    if "dts" in values:
        if not re.match(r"(?i)\\?MSDB\\", msdb_path):
            raise UsageError(r"/DTS reads only \MSDB\...; use /File for the file system's store")
        msdb_path = msdb_path.lstrip("\\")[len("MSDB") :]
    server = {"url": "mssql://", "server": values.get("server", "localhost"), "database": "msdb"}
    server |= {key: values[key] for key in ("user", "password") if key in values}
    raw_settings = {
        "name": "msdb",
        "connections": {"msdb": request["connections"].pop("msdb", server)},
        "variables": {"file": ""},
        "tasks": {
            "fetch": {"ssis.fetch": {"connection": "msdb", "package": msdb_path, "into": "file"}}
        },
    }

    async def fetch() -> Result:
        async with Runtime() as runtime:
            package = Package.from_raw(raw_settings, SourceLocation())
            return await runtime.run(package, translate_sql=request["translate_sql"])

    result = asyncio.run(fetch())
    if result.error:
        raise NotFoundError(result.error.message)
    return Path(result.variables["file"])


def _check_package(file: Path, dtexec_options: DtexecOptions, request: dict[str, Any]) -> str:
    """Load the package in `file` and return its name.

    This precedes the run because each type of load failure has a separate exit code.
    """
    with raise_as_definition_error(file):
        project, name = find_project(
            file, make_paths_absolute(request["map_paths"]), dtexec_options.values.get("package")
        )
        if name is None:
            raise UsageError("/File takes a .dtsx; use /Project with /Package")
        translation = project.translate(name, dtexec_options.overrides)
    for kind, problem in translation.diagnostics.blockers:
        if kind == BadPathError.KIND:
            raise UsageError(f"Could not set it: {problem.message}")
    PackageLoader(project).build(translation)
    _verify(translation.attributes, dtexec_options)
    return name


def _verify(attributes: Mapping[str, str], dtexec_options: DtexecOptions) -> None:
    """Check the package's `attributes` against the `/Verify...` options."""
    expected = dict(
        zip(
            _VERSION_ATTRIBUTES,
            dtexec_options.values.get("verifybuild", "").split(";"),
            strict=False,
        )
    )
    expected |= {
        "DTSID": dtexec_options.values.get("verifypackageid", ""),
        "VersionGUID": dtexec_options.values.get("verifyversionid", ""),
    }
    for name, value in expected.items():
        actual = attributes.get(name, "1" if name == "VersionMajor" else "0")
        if value and value.strip("{}").casefold() != actual.strip("{}").casefold():
            raise _VerificationError(f"the package's {name} is {actual}, not {value}")


async def _validate(
    target: str | Path, name: str | None, state: Path, console: Console, request: dict[str, Any]
) -> int:
    """Validate the package, print its problems, and return the exit code."""
    async with Runtime(state=state if isinstance(target, str) else None) as runtime:
        problems = await runtime.validate(target, name, **request)
    for problem in problems:
        console.report(problem.severity.capitalize(), problem.path, str(problem))
    is_valid = not any(
        problem.severity == "error" or request["warn_as_error"] for problem in problems
    )
    console.print_summary("succeeded" if is_valid else "failed", "validation")
    return 0 if is_valid else FAILED
