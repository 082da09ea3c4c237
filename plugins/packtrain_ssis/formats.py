"""The package format that loads `.dtsx`, `.dtproj` and `.ispac` files into the model."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

from packtrain import DefinitionError, Package, PacktrainError, Project
from packtrain.contracts import Reading
from packtrain.errors import NotDefinedError, NotFoundError, RefusedError, format_unknown_name
from packtrain.model.base.source_location import SourceLocation
from packtrain_ssis.errors import Blocker, UnsupportedError
from packtrain_ssis.project import Override, SsisProject, Translation
from packtrain_ssis.translation import password_detection, sandbox
from packtrain_ssis.translation.output_values import RawSettings, get_package_name


class FormatOptions(TypedDict, total=False):
    """The keys that a run's `format_options` may contain under `ssis`."""

    package: str
    """The name of the package to run."""
    overrides: list[Any]
    """Serialized `Override` pairs, which apply only to that package."""
    database: str
    """For a trial run: the SQLite file that replaces every database. No server is contacted."""
    started: float
    """For a trial run: its start time, in seconds since the epoch."""


def read(file: Path, reading: Reading) -> tuple[Project, Package | None]:
    """Load an SSIS package or project.

    Return the project that contains `file`, and the package that `file` or `reading.options`
    selects, if any.
    """
    with raise_as_definition_error(file):
        name = reading.options.get("ssis", {}).get("package")
        project, name = find_project(file, reading.map_paths, name)
        return _load(project, name, reading)


def find_project(
    target: Path, map_paths: Mapping[str, str], name: str | None = None
) -> tuple[SsisProject, str | None]:
    """Return the project that contains the file or directory `target`, and a package name.

    The package is `target` if that is a `.dtsx` file, and otherwise the one that matches `name`.
    `map_paths` maps Windows path prefixes to local directories.
    """
    if not target.exists():
        raise NotFoundError(f"the file {target} does not exist")
    suffix = "" if target.is_dir() else target.suffix.casefold()
    if suffix not in ("", ".dtsx", ".dtproj", ".ispac"):
        raise RefusedError(f"{target} is not a .dtsx, .dtproj or .ispac file")
    project_path = target if suffix in ("", ".ispac") else target.parent
    project = SsisProject(project_path, map_paths)
    if suffix == ".dtsx":
        return project, get_package_name(target.name)
    return project, name and require_package(project, name)


def make_paths_absolute(map_paths: Mapping[str, str]) -> dict[str, str]:
    """Resolve command-line `map_paths` against the working directory, not the project's."""
    return {
        prefix: str(Path(directory).expanduser().absolute())
        for prefix, directory in map_paths.items()
    }


def require_package(project: SsisProject, name: str) -> str:
    """Return the name of the package that matches `name`, or raise `NotDefinedError`."""
    exact_name = project.find_package(name)
    if exact_name is None:
        raise NotDefinedError(format_unknown_name("package", name, project.files))
    return exact_name


def translate_reachable(project: SsisProject, name: str) -> Iterator[Translation]:
    """Yield the package `name` of `project`, and every descendant that is statically known."""
    pending = [(project, name)]
    visited_files: set[str] = set()
    while pending:
        project, name = pending.pop()
        for package in project.translate_with_children(name):
            if package.file not in visited_files:
                visited_files.add(package.file)
                yield package
                pending += _find_child_projects(project, package)


def _find_child_projects(
    project: SsisProject, package: Translation
) -> Iterator[tuple[SsisProject, str]]:
    """Yield the project and name of each child that `package` calls by a constant file path."""
    for path in package.diagnostics.child_files:
        if not isinstance(path, str):
            continue
        try:
            child_project, name = find_project(
                project.locator.locate(path), project.locator.map_paths or {}
            )
        except PacktrainError:  # The run reports this error.
            continue
        if name:
            if project.trial_start_time:
                child_project.confine_access(project.trial_start_time)
            yield child_project, name


@contextmanager
def raise_as_definition_error(file: Path) -> Iterator[None]:
    """Convert an `UnsupportedError` to a `DefinitionError`, located in `file` by default."""
    try:
        yield
    except UnsupportedError as error:
        raise DefinitionError(
            [Blocker.from_error(error, "", SourceLocation(str(file))).problem]
        ) from None


def _load(
    project: SsisProject, name: str | None, reading: Reading
) -> tuple[Project, Package | None]:
    options = cast(FormatOptions, reading.options.get("ssis", {}))
    if "started" in options:
        project.confine_access(options["started"])
    if "database" in options:
        loader = create_trial_loader(project, options["database"])
    else:
        loader = PackageLoader(project)
    overrides = [Override(*pair) for pair in options.get("overrides", ()) if reading.is_target]
    package = None
    if name and overrides:
        package = loader.build(project.translate(name, overrides))
    elif name:
        package = loader[name]
    return loader.build_project(), package


def create_trial_loader(project: SsisProject, database: str) -> PackageLoader:
    """Return a loader whose packages use the SQLite file `database` and contact no server."""
    return PackageLoader(project, partial(sandbox.confine_settings, database=database))


class PackageLoader(Mapping[str, Package]):
    """The packages of `project` by name, each translated and built on first access. Thread-safe.

    `rewrite` transforms the raw settings of the project and of each package before they are built.
    """

    def __init__(
        self,
        project: SsisProject,
        rewrite: Callable[[RawSettings], RawSettings] = lambda raw_settings: raw_settings,
    ) -> None:
        self._project = project
        self._rewrite = rewrite
        self._translations: dict[str, Translation] = {}
        self._packages: dict[str, Package] = {}
        self._lock = threading.RLock()

    def build_project(self) -> Project:
        """Build the model's `Project`, with this loader as its source of packages."""
        project = self._project
        raw_settings = self._rewrite(project.get_shared_settings())
        return Project.from_raw(
            raw_settings, SourceLocation(str(project.project_files.path))
        ).copy_with(
            folder=project.directory,
            package_folder=project.project_files.path,
            source=self,
            is_confined=project.locator.is_confined,
        )

    def get_translation(self, name: str) -> Translation:
        """Return the cached translation of the package `name`."""
        with self._lock:
            if name not in self._translations:
                self._translations[name] = self._project.translate(name)
            return self._translations[name]

    def build(self, translation: Translation) -> Package:
        """Build the `Package` for `translation`. Raise `DefinitionError` if it has blockers."""
        diagnostics = translation.diagnostics
        raw_settings = translation.raw_settings
        if diagnostics.blockers or raw_settings is None:
            raise DefinitionError(blocker.problem for blocker in diagnostics.blockers)
        raw_settings = self._rewrite(
            password_detection.add_masking_parameters(raw_settings, self._project.parameters)
        )
        package = Package.from_raw(
            {"name": translation.name, **raw_settings}, SourceLocation(translation.file, 1)
        )
        return package.copy_with(warnings=tuple(diagnostics.warnings))

    def __getitem__(self, name: str) -> Package:
        name = require_package(self._project, name)
        with self._lock:
            if name not in self._packages:
                self._packages[name] = self.build(self.get_translation(name))
            return self._packages[name]

    def __contains__(self, name: object) -> bool:
        return self._project.find_package(str(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._project.files)

    def __len__(self) -> int:
        return len(self._project.files)
