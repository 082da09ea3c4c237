"""The command `validate`."""

from pathlib import Path
from typing import Any

import click

from packtrain.cli import options, output, state_paths
from packtrain.events import to_json_value


@click.command()
@options.target
@options.overrides
@click.option("--offline", is_flag=True, help="Open no connection.")
@options.state
@options.as_json
@options.run_async
async def validate(
    target: str, name: str | None, state: Path | None, as_json: bool, **request: Any
) -> None:
    """Check a package, or a whole project, without running it."""
    async with state_paths.create_loading_runtime(target, state) as runtime:
        problems = await runtime.validate(target, name, **request)
    error_count = sum(problem.severity == "error" for problem in problems)
    warning_count = len(problems) - error_count
    is_valid = not error_count and not (request["warn_as_error"] and warning_count)
    if as_json:
        output.print_json(to_json_value(problems))
    else:
        for problem in problems:
            output.print_line(output.format_problem(problem))
        summary = "valid" if is_valid else "not valid"
        if problems:
            summary += f": {output.format_count(error_count, 'error')}"
            summary += f", {output.format_count(warning_count, 'warning')}"
        output.print_line(summary)
    if not is_valid:
        raise click.exceptions.Exit(output.EXIT_FAILED)
