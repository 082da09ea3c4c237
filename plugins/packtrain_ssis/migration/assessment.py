"""Determines which packages can run, and what blocks the others."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from packtrain import PacktrainError, Runtime
from packtrain.model.base.source_location import SourceLocation
from packtrain_ssis.control_flow.connections import SERVER_KINDS
from packtrain_ssis.errors import Blocker, UnsupportedError
from packtrain_ssis.migration.validation import PackageValidator
from packtrain_ssis.project import SsisProject, Translation
from packtrain_ssis.translation import sandbox
from packtrain_ssis.translation.output_values import RawSettings, get_package_name

_WINDOWS_PATH = re.compile(r'(?:^|")((?:[A-Za-z]:\\|\\\\+\w)[^"|;\n]*)')


@dataclass
class Assessment:
    """The result for the package file `path`. `loaded` is false if it could not be read."""

    path: str
    loaded: bool = False
    executable_count: int = 0
    blockers: list[Blocker] = field(default_factory=list)
    required_secrets: list[str] = field(default_factory=list)
    """The secrets that a run needs, each with its environment variable."""
    connections: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    """The Windows directories that the package references, which must be mapped."""

    def as_json(self) -> RawSettings:
        """Return the object that `ssis assess --json` prints."""
        return {
            "path": self.path,
            "loaded": self.loaded,
            "runnable": self.loaded and not self.blockers,
            "executables": self.executable_count,
            "blockers": [format_blocker(blocker, self.path) for blocker in self.blockers],
            "supply": self.required_secrets,
            "connections": self.connections,
            "folders": self.directories,
        }


def format_blocker(blocker: Blocker, package_file: str) -> str:
    """Return `blocker` as one line. Its file is named only if it differs from `package_file`."""
    problem = blocker.problem
    file = Path(problem.file or package_file).name
    location_parts = []
    if file != Path(package_file).name:
        location_parts.append(file)
    if problem.line:
        location_parts.append(f"line {problem.line}")
    text = ": ".join(filter(None, (problem.path, problem.message)))
    if location_parts:
        text += f" ({', '.join(location_parts)})"
    return text


def rank_blockers(assessments: Iterable[Assessment]) -> list[tuple[str, int, int]]:
    """Return `(kind, count, sole count)` for each kind of blocker in `assessments`, by count.

    The count is the number of packages that it blocks, and the sole count is the number that
    nothing else blocks.
    """
    kinds = [{blocker.kind for blocker in assessment.blockers} for assessment in assessments]
    counts = Counter(kind for package_kinds in kinds for kind in sorted(package_kinds))
    sole_counts = Counter(
        kind for package_kinds in kinds if len(package_kinds) == 1 for kind in package_kinds
    )
    return [(kind, count, sole_counts[kind]) for kind, count in counts.most_common()]


async def assess(
    paths: Iterable[Path], map_paths: Mapping[str, str], dialect: str | None = None
) -> AsyncIterator[Assessment]:
    """Yield an assessment for each package in `paths`, which are files or directories.

    `map_paths` maps Windows path prefixes to local directories. If `dialect` is set, SQL that
    cannot be translated to it is a blocker too.
    """
    by_project: dict[Path, list[Path]] = {}
    for file in dict.fromkeys(file for path in paths for file in _find_package_files(path)):
        is_archive = file.suffix.casefold() == ".ispac"
        by_project.setdefault(file if is_archive else file.parent, []).append(file)
    async with Runtime() as runtime:
        for project_path, files in by_project.items():
            try:
                project = SsisProject(project_path.absolute(), map_paths)
            except UnsupportedError as error:
                yield Assessment(
                    str(project_path), blockers=[Blocker.from_error(error, "", SourceLocation())]
                )
                continue
            validator = PackageValidator(project, runtime)
            if files == [project_path]:  # An archive: assess each of its packages.
                files = [project_path / name for name in project.files.values()]
            for file in files:
                yield await _assess_package(file, project, validator, dialect)


def _find_package_files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.suffix.casefold() in (".dtsx", ".ispac"))
        yield from sorted(
            file for file in files if file.is_file() and ".packtrain" not in file.parts
        )
    elif path.suffix.casefold() == ".dtproj":
        yield from sorted(
            file for file in path.parent.iterdir() if file.suffix.casefold() == ".dtsx"
        )
    elif path.suffix.casefold() in (".dtsx", ".ispac"):
        yield path
    else:
        raise PacktrainError(f"{path} is not a directory, or a .dtsx, .dtproj or .ispac file")


async def _assess_package(
    file: Path, project: SsisProject, validator: PackageValidator, dialect: str | None
) -> Assessment:
    translation = validator.packages.get_translation(get_package_name(file.name))
    result = Assessment(
        str(file), translation.raw_settings is not None, translation.executable_count
    )
    if translation.raw_settings:
        result.required_secrets = list(list_required_secrets(translation, project))
        managers = translation.diagnostics.managers.values()
        result.connections = [manager.name for manager in managers if manager.kind in SERVER_KINDS]
        result.directories = _find_windows_directories(translation, project)
    result.blockers = list(translation.diagnostics.blockers) or await validator.find_blockers(
        translation
    )
    if dialect and translation.raw_settings:
        for problem in sandbox.find_untranslatable_sql(
            translation.raw_settings, dialect, translation.name
        ):
            result.blockers.append(Blocker("SQL that cannot be translated", problem))
    return result


def _find_windows_directories(translation: Translation, project: SsisProject) -> list[str]:
    """Return the outermost Windows directories that `translation` references."""
    texts = _iterate_strings(
        [_get_used_project_parameters(translation, project), translation.raw_settings]
    )
    paths = {PureWindowsPath(path) for text in texts for path in _WINDOWS_PATH.findall(text)}
    directories = {path.parent if path.suffix or "*" in path.name else path for path in paths}
    return sorted(str(path) for path in directories if not directories.intersection(path.parents))


def _iterate_strings(value: object, key: str = "") -> Iterator[str]:
    """Yield the strings in `value`, which is stored under `key`, that could contain a path."""
    if isinstance(value, str) and key not in ("query", "description", "connection_string"):
        yield value.replace("\\\\", "\\") if key == "expr" else value
    elif isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iterate_strings(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_strings(child, key)


def _get_used_project_parameters(translation: Translation, project: SsisProject) -> RawSettings:
    used_names = translation.diagnostics.project_parameters
    return {
        name: declaration for name, declaration in project.parameters.items() if name in used_names
    }


def list_required_secrets(translation: Translation, project: SsisProject) -> Iterator[str]:
    """Yield `name (ENVIRONMENT_VARIABLE)` for each secret that a run of `translation` requires."""
    diagnostics = translation.diagnostics
    raw_settings = translation.raw_settings or {}
    parameters = (
        _get_used_project_parameters(translation, project)
        | diagnostics.get_parameters("$Project")
        | raw_settings.get("parameters", {})
    )
    for name, declaration in parameters.items():
        if isinstance(declaration, dict) and declaration.get("required"):
            yield f"{name} ({declaration['env']})"
