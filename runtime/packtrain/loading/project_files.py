"""Finding and parsing the YAML files of projects and packages. These functions block."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain.errors import (
    DefinitionError,
    NotFoundError,
    Problem,
    RefusedError,
    UnknownTargetError,
    find_closest_name,
    format_unknown_name,
)
from packtrain.model import Package, Project
from packtrain.model.base.definition import Definition
from packtrain.model.base.source_location import LocatedDict, SourceLocation
lazy from packtrain.loading.yaml_reader import find_unicode_spaces, read_yaml

MAX_FILE_SIZE = 64 << 20
YAML_SUFFIXES = (".yaml", ".yml")
PACKAGES = "packages"


def find_project_file(directory: Path) -> Path | None:
    """Return the project file in `directory`, or None."""
    files = (directory / f"project{suffix}" for suffix in YAML_SUFFIXES)
    return next(filter(Path.is_file, files), None)


def find_package_files(directory: Path | None) -> dict[str, Path]:
    """Return the YAML files in `directory`, by package name."""
    if directory is None or not directory.is_dir():
        return {}
    return {
        file.stem: file
        for file in sorted(directory.iterdir())
        if file.suffix.lower() in YAML_SUFFIXES and not file.name.startswith(".")
    }


def read_project(file: Path) -> Project:
    """Parse the project `file`, or raise `DefinitionError`."""
    directory = file.parent
    project = _parse_definition(Project, file, read_content(file), directory.name or "project")
    internal_keys = project.model_fields_set & {
        name for name, field in Project.model_fields.items() if not field.repr and name != "place"
    }
    if internal_keys:
        messages = (
            format_unknown_name("key", key, Project.get_public_keys()) for key in internal_keys
        )
        raise DefinitionError(Problem(message=message, file=str(file)) for message in messages)
    return project.model_copy(update={"folder": directory, "package_folder": directory / PACKAGES})


def read_package(file: Path, content: bytes, task_types: Mapping[str, Any]) -> Package:
    """Parse `content`, from `file`, and validate its tasks against `task_types`."""
    return _parse_definition(Package, file, content, file.stem, task_types=task_types)


def read_content(file: Path) -> bytes:
    """Return the content of the definition `file`, which is limited to `MAX_FILE_SIZE`."""
    try:
        with file.open("rb") as stream:
            size = file.stat().st_size
            if size == 0:  # it may be a pipe, whose size is unknown
                return stream.read(MAX_FILE_SIZE)
            if size <= MAX_FILE_SIZE:
                return stream.read()
    except FileNotFoundError:
        raise NotFoundError(f"the file {file} does not exist") from None
    except OSError as error:
        raise DefinitionError([Problem(message=str(error.strerror), file=str(file))]) from None
    message = f"a definition file is at most {MAX_FILE_SIZE >> 20} MB"
    raise DefinitionError([Problem(message=message, file=str(file))])


def _parse_definition[D: Definition](
    definition_type: type[D], file: Path, content: bytes, name: str, **context: Any
) -> D:
    try:
        return _parse_document(definition_type, file, content, name, **context)
    except DefinitionError as error:
        # These spaces are valid in text, so they are reported only as the cause of other problems.
        problems = [*find_unicode_spaces(content, str(file)), *error.problems]
        raise DefinitionError(sorted(problems, key=lambda problem: problem.line or 0)) from None


def _parse_document[D: Definition](
    definition_type: type[D], file: Path, content: bytes, name: str, **context: Any
) -> D:
    location = SourceLocation(str(file), 1)
    document, problems = read_yaml(content, str(file))
    if document is None and definition_type is Project:
        document = LocatedDict(location)
    if not isinstance(document, dict):
        reason = "the file is empty" if document is None else "this is not a mapping"
        example_key = "tasks" if definition_type is Package else "name"
        message = f"{reason}; expected keys such as {example_key}"
        raise DefinitionError([Problem(message=message, file=str(file), line=1)])
    if document.get("name") in (None, ""):
        document["name"] = name
    try:
        definition = definition_type.from_raw(document, location, **context)
    except DefinitionError as error:
        problems += error.problems
    if problems:
        raise DefinitionError(problems)
    return definition


def get_project_directory(target: Path) -> Path:
    """Return the base directory of the relative paths in the file or directory `target`."""
    target = target.expanduser().resolve()
    if target.is_dir():
        return target
    is_in_project = target.parent.name == PACKAGES and find_project_file(target.parent.parent)
    if is_in_project:
        return target.parent.parent
    return target.parent


def resolve_target(target: Path) -> Path:
    """Return `target` as an absolute path. Raise unless it is a file or a project directory."""
    target = target.expanduser().resolve()
    if not target.exists():
        message = f"{target} does not exist"
        if suggestion := find_closest_name(
            target.name, (path.name for path in target.parent.glob("*"))
        ):
            message += f"; did you mean '{suggestion}'?"
        raise UnknownTargetError(message)
    if target.is_dir() and not find_project_file(target):
        raise RefusedError(f"{target} has no project.yaml; name a package file, or run init")
    return target
