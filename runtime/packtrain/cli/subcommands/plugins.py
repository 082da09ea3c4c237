"""The commands `plugins` and `schema`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from packtrain.cli import options, output
from packtrain.errors import PacktrainError
from packtrain.loading import Plugins
from packtrain.loading.json_schema import build_json_schema
from packtrain.model import Package, Project


@click.command()
@options.as_json
def plugins(as_json: bool) -> None:
    """List the task types, connections and other plugins that are installed."""
    descriptions = list(_describe_plugins(Plugins()))
    if as_json:
        output.print_json(descriptions)
        return
    name_width = max(len(plugin["name"]) for plugin in descriptions)
    for group in dict.fromkeys(plugin["group"] for plugin in descriptions):
        output.print_line(f"{group}:")
        for plugin in (plugin for plugin in descriptions if plugin["group"] == group):
            source = f"{plugin['distribution']} {plugin['version']}"
            details = plugin["error"] or plugin["summary"]
            output.print_line(f"  {plugin['name']:{name_width}}  {source}  {details}")


def _describe_plugins(installed: Plugins) -> Iterator[dict[str, Any]]:
    for group in installed.groups:
        for name in group:
            summary = ""
            error_message = None
            try:
                summary = (group[name].__doc__ or "").strip().partition("\n")[0]
            except PacktrainError as error:
                error_message = str(error)
            distribution = group.entry_points[name].dist
            yield {
                "group": group.name,
                "name": name,
                "distribution": distribution and distribution.name,
                "version": distribution and distribution.version,
                "summary": summary,
                "error": error_message,
            }


@click.command()
@click.argument("kind", type=click.Choice(["package", "project"]), default="package")
def schema(kind: str) -> None:
    """Print the JSON Schema of a package or project file, for an editor."""
    installed = Plugins().tasks
    task_types = {}
    for name in installed:
        try:
            task_types[name] = installed[name]
        except PacktrainError as error:
            output.print_error(f"warning: {error}")
    root = Package if kind == "package" else Project
    output.print_line(json.dumps(build_json_schema(root, task_types), indent=2))
