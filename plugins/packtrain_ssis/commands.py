"""The `packtrain ssis` command group: `assess`, `try` and `convert`."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from packtrain import Result, Runtime
from packtrain.cli import options, output
from packtrain.cli.attending import run_in_foreground
from packtrain.errors import RefusedError
from packtrain_ssis.formats import (
    FormatOptions,
    create_trial_loader,
    find_project,
    make_paths_absolute,
    raise_as_definition_error,
)
from packtrain_ssis.migration import assessment, conversion
from packtrain_ssis.migration.conversion import STUB_MODULE
lazy from packtrain_ssis.migration.trial_run import create_missing_tables, get_saved_tables

_EXISTING_PATH = click.Path(exists=True, path_type=Path)
_MAX_LISTED = 5


@click.group()
def ssis() -> None:
    """Assess, try and convert SSIS packages."""


def _print_assessment(result: assessment.Assessment) -> None:
    status = "blocked" if result.blockers else "runs"
    output.print_line(f"{status:8}{result.path}")
    for blocker in result.blockers[:_MAX_LISTED]:
        output.print_line(f"          {assessment.format_blocker(blocker, result.path)}")
    omitted_count = len(result.blockers) - _MAX_LISTED
    if omitted_count > 0:
        output.print_line(f"          and {omitted_count} more; --json lists them all")
    requirements = {
        "supply": result.required_secrets,
        "connect": result.connections,
        "map": result.directories,
    }
    for verb, names in requirements.items():
        for name in names:
            output.print_line(f"          {verb} {name}")


def _is_mappable_path(value: str) -> bool:
    """Return whether the parameter `value` is an existing file or directory.

    A lone `/` or `.` is more likely a delimiter, and must not grant access to everything under it.
    """
    with suppress(OSError):  # `value` is too long to be a path.
        return Path(value).name not in ("", "..") and Path(value).exists()
    return False


@ssis.command()
@click.argument("paths", nargs=-1, required=True, type=_EXISTING_PATH)
@click.option(
    "--translate-for",
    "dialect",
    type=click.Choice(["sqlite", "postgresql"]),
    help="Also block on SQL tasks that cannot be translated for this database.",
)
@options.map_paths
@options.as_json
@options.run_async
async def assess(
    paths: tuple[Path, ...], dialect: str | None, map_paths: dict[str, str], as_json: bool
) -> None:
    """Report which packages will run, and what blocks the others."""
    results = [
        result async for result in assessment.assess(paths, make_paths_absolute(map_paths), dialect)
    ]
    if as_json:
        output.print_json([result.as_json() for result in results])
        return
    for result in results:
        _print_assessment(result)
    runnable_count = sum(not result.blockers for result in results)
    output.print_line(
        f"\n{runnable_count:,} of {output.format_count(len(results), 'package')} will run"
    )
    ranking = assessment.rank_blockers(results)
    if ranking:
        output.print_line("")
        rows = ([str(count), str(sole_count), kind] for kind, count, sole_count in ranking)
        output.print_table(["blocks", "alone", "cause"], rows)


@ssis.command(name="try")
@click.argument("target", metavar="PACKAGE", type=_EXISTING_PATH)
@click.argument("name", required=False)
@click.option(
    "--database",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The SQLite file that replaces every database.",
)
@options.map_paths
@options.parameters
@options.as_json
def try_package(
    target: Path, name: str | None, database: Path, map_paths: dict[str, str], **request: Any
) -> None:
    """Run a .dtsx, or the package NAME of an .ispac, safely: on SQLite, in mapped directories."""

    target = target.resolve()
    database = database.resolve()
    if "?" in str(database):
        raise RefusedError(f"the path of --database must not contain '?': {database}")
    # A parameter whose value is an existing path implicitly maps that path to itself.
    values = request["parameters"].values()
    implicit_mappings = {value: value for value in values if _is_mappable_path(value)}
    map_paths = make_paths_absolute(implicit_mappings | map_paths)
    with raise_as_definition_error(target):
        project, name = find_project(target, map_paths, name)
        if not name and len(project.files) == 1:
            name = next(iter(project.files))
        if not name:
            raise RefusedError(
                f"specify NAME, one of the project's packages: {', '.join(project.files)}"
            )
        project.confine_access(time.time())
        create_trial_loader(project, str(database))[name]  # Reject the package before any write.
        tables = list(get_saved_tables(project, name))
    if target.is_dir():
        target /= project.files[name]
    format_options = {
        "ssis": FormatOptions(package=name, database=str(database), started=time.time())
    }

    async def run_once(runtime: Runtime, **run_options: Any) -> AsyncIterator[Result]:
        for table in await create_missing_tables(tables, database):
            output.print_error(f"Created the table {table}")
        result = await runtime.run(
            target, map_paths=map_paths, format_options=format_options, **run_options
        )
        if result.error and "there is no table" in result.error.message:
            output.print_error(
                f"Only a data flow's tables are created; make the others in {database}"
            )
        yield result

    run_in_foreground(run_once, None, **request)


@ssis.command()
@click.argument("source", type=_EXISTING_PATH)
@click.argument("output_directory", metavar="DIR", type=click.Path(path_type=Path))
@options.map_paths
def convert(source: Path, output_directory: Path, map_paths: dict[str, str]) -> None:
    """Write a .dtsx with its children, or a whole project, as a YAML project."""
    with raise_as_definition_error(source):
        project, main_package = find_project(source.resolve(), make_paths_absolute(map_paths))
        if not project.files:
            message = f"{source} directly contains no .dtsx file"
            subdirectories = sorted({str(file.parent) for file in source.rglob("*.dtsx")})
            if subdirectories:
                message += (
                    f"; convert one project at a time: {', '.join(subdirectories[:_MAX_LISTED])}"
                )
            raise RefusedError(message)
        packages, required_secrets = conversion.convert(project, main_package, output_directory)
    for package in packages:
        diagnostics = package.diagnostics
        for problem in (
            *diagnostics.warnings,
            *(blocker.problem for blocker in diagnostics.blockers),
        ):
            output.print_error(output.format_problem(problem))
    converted = [package for package in packages if not package.diagnostics.blockers]
    output.print_line(
        f"Converted {len(converted):,} of {output.format_count(len(packages), 'package')}"
    )
    for package in converted:
        required_secrets += assessment.list_required_secrets(package, project)
    for name in dict.fromkeys(required_secrets):
        output.print_line(f"Supply {name}")
    stub_file = output_directory / f"{STUB_MODULE}.py"
    if stub_file.exists():
        output.print_line(f"Fill in the stand-ins in {stub_file}")
    click.get_current_context().exit(output.EXIT_FAILED if len(converted) < len(packages) else 0)
