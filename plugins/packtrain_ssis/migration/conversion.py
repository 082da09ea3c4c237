"""Writes an SSIS project as a YAML project."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from packtrain import DefinitionError, Task
from packtrain.errors import RefusedError
from packtrain.model.base.source_location import SourceLocation
from packtrain_ssis.migration.redaction import redact
from packtrain_ssis.migration.yaml_writer import dump_yaml
from packtrain_ssis.project import SsisProject, Translation
from packtrain_ssis.translation.diagnostics import ScriptReference
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

STUB_MODULE = "ssis_scripts"
_TRAILING_KEYS = ("parameters", "variables", "connections", "tasks", "handlers")


class Conversion(NamedTuple):
    """The result of `convert`. `packages` includes those that blockers kept from being written."""

    packages: list[Translation]
    required_secrets: list[str]
    """The parameters that replace the removed passwords."""


def convert(
    ssis_project: SsisProject, main_package: str | None, output_directory: Path
) -> Conversion:
    """Write `ssis_project` to `output_directory`, which must be empty or missing.

    Write `main_package` and its children, or every package if it is None. Packages with blockers
    are skipped. A stub is generated for each script that has no replacement.
    """
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise RefusedError(f"{output_directory} is not an empty directory")

    ssis_project.can_keep_disabled = _is_valid_task

    def translate() -> list[Translation]:
        if main_package:
            return ssis_project.translate_with_children(main_package)
        return [ssis_project.translate(name) for name in ssis_project.files]

    translations = translate()
    stubs = _name_stubs(
        script
        for script in _collect_scripts(translations)
        if script.path not in ssis_project.replacements
    )
    if stubs:
        ssis_project.extra_replacements = {
            script.path: f"{STUB_MODULE}:{name}" for name, script in stubs.items()
        }
        translations = translate()
    converted = [package for package in translations if not package.diagnostics.blockers]
    if not converted:
        return Conversion(translations, [])
    (output_directory / "packages").mkdir(parents=True)
    required_secrets = _write_project(ssis_project, converted, main_package, output_directory)
    scripts = _collect_scripts(converted)
    used_stubs = {name: script for name, script in stubs.items() if script in scripts}
    _write_replacements(ssis_project, scripts, used_stubs, output_directory)
    return Conversion(translations, required_secrets)


def _collect_scripts(packages: list[Translation]) -> list[ScriptReference]:
    return [script for package in packages for script in package.diagnostics.scripts]


def _is_valid_task(task: RawSettings) -> bool:
    entry_points = distribution("packtrain").entry_points.select(group="packtrain.tasks")
    try:
        Task.from_raw(
            task, SourceLocation(), task_types={entry.name: entry.load() for entry in entry_points}
        )
    except DefinitionError:
        return False
    return True


def _write_project(
    ssis_project: SsisProject,
    packages: list[Translation],
    main_package: str | None,
    output_directory: Path,
) -> list[str]:
    """Write `project.yaml` and `packages`. Return the parameters that replace passwords."""
    shared = ssis_project.get_shared_settings()
    used_names = {name for package in packages for name in package.diagnostics.managers}
    names = [package.name for package in packages]
    project = {
        "name": shared.pop("name"),
        "main": main_package if main_package in names else None,
        "map_paths": dict(ssis_project.locator.map_paths or {}),
        **shared,
        "connections": {
            name: connection
            for name, connection in shared.get("connections", {}).items()
            if name in used_names
        },
    }
    files = {package.name: package.raw_settings or {} for package in packages}
    required_secrets = redact(project, files)
    _write_yaml(output_directory / "project.yaml", project)
    for name, raw_settings in files.items():
        _write_yaml(output_directory / "packages" / f"{name}.yaml", raw_settings)
    return required_secrets


def _write_yaml(file: Path, raw_settings: RawSettings) -> None:
    keys = sorted(
        raw_settings, key=lambda key: _TRAILING_KEYS.index(key) if key in _TRAILING_KEYS else -1
    )
    content = omit_defaults({key: raw_settings[key] for key in keys})
    file.write_text(dump_yaml(content or {"tasks": {}}), encoding="utf-8")


def _name_stubs(scripts: Iterable[ScriptReference]) -> dict[str, ScriptReference]:
    """Return `scripts` by a unique Python function name."""
    stubs: dict[str, ScriptReference] = {}
    for script in dict.fromkeys(scripts):
        segments = script.path.split("/")
        package = segments[0] if len(segments) > 1 else "script"
        name = re.sub(r"[^a-z0-9]+", "_", f"{package} {segments[-1]}".lower()).strip("_")
        if not re.match(r"[a-z].*_", name):
            name = f"script_{name}"
        if name in stubs:
            name = f"{name}_{len(stubs) + 1}"
        stubs[name] = script
    return stubs


def _write_replacements(
    ssis_project: SsisProject,
    scripts: list[ScriptReference],
    stubs: Mapping[str, ScriptReference],
    output_directory: Path,
) -> None:
    """Write the module of `stubs`, and copy the modules that already replace any of `scripts`."""
    if stubs:
        lines = ['"""Stand-ins for C# and VB scripts. Each fails until it is written."""']
        lines += (line for name, script in stubs.items() for line in _render_stub(name, script))
        (output_directory / f"{STUB_MODULE}.py").write_text(
            "\n".join(lines) + "\n", encoding="utf-8"
        )
    references = (ssis_project.replacements.get(script.path, "") for script in scripts)
    for module in {re.split(r"[.:]", reference)[0] for reference in references}:
        if not module.isidentifier():
            continue
        package = ssis_project.directory / module
        file = ssis_project.directory / f"{module}.py"
        if package.is_dir():
            shutil.copytree(package, output_directory / module, dirs_exist_ok=True)
        elif file.is_file():
            shutil.copy(file, output_directory)


def _render_stub(name: str, script: ScriptReference) -> Iterator[str]:
    parameters = "batch=None, *, ctx" if script.is_component else "ctx"
    yield f"\n\ndef {name}({parameters}):"
    for line in f"{script.path}\n{script.notes}".strip().splitlines():
        yield "    # " + "".join(filter(str.isprintable, line))
    message = f"write the stand-in for {script.path}"
    yield f"    raise NotImplementedError({message!r})"
