"""Deployed versions of projects: frozen copies of their definitions, Python and SQL."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from packtrain.archive import compute_digest, create_archive, extract_archive
from packtrain.errors import NotFoundError, RefusedError, format_unknown_name
from packtrain.model.project import Deployment
from packtrain.model.source_files import CATALOG_SUFFIX, SQL_SUFFIXES, is_source_directory
from packtrain.state.database import StateDatabase

MAX_SIZE = 512 << 20
_COLUMNS = "project, number, digest, folder, env, deployed, activated"
# The version activated last is the current one. Undeploying shifts the counts to 0 and below.
_LAST_ACTIVATED = "(SELECT max(activated) FROM versions WHERE project = v.project)"
_IS_CURRENT = f"activated > 0 AND activated = {_LAST_ACTIVATED}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    """One deployed version of a project. `digest` identifies its files."""

    project: str
    number: int
    digest: str
    folder: str
    env: str | None
    deployed: datetime
    is_current: bool

    def has_changes(self) -> bool:
        """Return whether the source directory differs from this version. False if unreadable."""
        with suppress(OSError, RefusedError):
            return compute_digest(read_project_files(Path(self.folder))) != self.digest
        return False


def read_project_files(directory: Path) -> dict[str, bytes]:
    """Read the definitions, Python and SQL in `directory`, by relative path, but no data."""
    files = [
        *_find_definitions(directory),
        *_find_python_files(directory),
        *_find_sql_files(directory),
    ]
    return _read_files(directory, files)


def read_python_files(directory: Path) -> dict[str, bytes]:
    """Read the Python files in `directory`, by relative path."""
    return _read_files(directory, _find_python_files(directory))


def _read_files(directory: Path, files: Iterable[Path]) -> dict[str, bytes]:
    sizes = {file: file.stat().st_size for file in sorted(files)}
    if sum(sizes.values()) > MAX_SIZE:
        largest_file = max(sizes, key=sizes.__getitem__)
        raise RefusedError(
            f"{directory} has over {MAX_SIZE >> 20} MB of definitions, Python and SQL; "
            f"the largest file is {largest_file}"
        )
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in sizes}


def _find_definitions(directory: Path) -> Iterator[Path]:
    for parent in (directory, directory / "packages"):
        yield from (file for file in parent.glob("[!.]*") if _is_definition(file, directory))


def _find_python_files(directory: Path) -> Iterator[Path]:
    for parent, directory_names, file_names in os.walk(directory):
        # Only what an import could reach, and no environment that lives in the project.
        directory_names[:] = [
            name
            for name in directory_names
            if name.isidentifier() and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(parent, name) for name in file_names if name.endswith(".py"))


def _find_sql_files(directory: Path) -> Iterator[Path]:
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = [
            name for name in directory_names if is_source_directory(Path(parent, name))
        ]
        files = (Path(parent, name) for name in file_names if name.lower().endswith(SQL_SUFFIXES))
        yield from filter(Path.is_file, files)


def _is_definition(file: Path, project_directory: Path) -> bool:
    is_yaml = file.suffix.lower() in (".yaml", ".yml")
    return is_yaml and (file.parent != project_directory or file.stem == "project")


class Catalog:
    """The `versions` table of a state file, and the extracted files beside it."""

    def __init__(self, store: StateDatabase) -> None:
        self._store = store
        self._extraction_directory = Path(f"{store.file}{CATALOG_SUFFIX}")

    async def list_versions(
        self, project: str | None = None, *, current: bool = False
    ) -> list[Version]:
        """Return the versions of `project` or of all projects, newest first.

        With `current`, return only the current version of each.
        """
        rows = await self._store.execute(
            f"SELECT {_COLUMNS}, {_IS_CURRENT} AS is_current FROM versions AS v "
            "WHERE project = coalesce(?, project) AND (is_current OR NOT ?) "
            "ORDER BY project, number DESC",
            (project, current),
        )
        return list(map(_parse_version, rows))

    async def get_current_version(self, project: str) -> Version:
        """Return the current version of `project`, or raise `NotFoundError`."""
        if current_versions := await self.list_versions(project, current=True):
            return current_versions[0]
        deployed_names = [version.project for version in await self.list_versions(current=True)]
        raise NotFoundError(format_unknown_name("deployed project", project, deployed_names))

    async def get_last_active_version(self, project: str) -> Version | None:
        """Return the current version of `project`, or its last one before it was undeployed."""
        rows = await self._store.execute(
            f"SELECT {_COLUMNS}, {_IS_CURRENT} FROM versions AS v "
            f"WHERE project = ? AND activated = {_LAST_ACTIVATED}",
            (project,),
        )
        return _parse_version(rows[0]) if rows else None

    async def _get_version(self, project: str, number: int) -> Version:
        for version in await self.list_versions(project):
            if version.number == number:
                return version
        raise RefusedError(f"{project} has no version {number or 'before its first'}")

    async def add(
        self, project: str, directory: Path, env: str | None, files: Mapping[str, bytes]
    ) -> Version:
        """Store `files` from `directory` as the current version, unless it is identical."""
        identity = (compute_digest(files), str(directory), env)
        versions = await self.list_versions(project)
        for version in versions:
            if version.is_current and (version.digest, version.folder, version.env) == identity:
                return version
        # The condition lets processes that deploy the same files concurrently share one version.
        last_number = max((version.number for version in versions), default=0)
        await self._store.execute(
            f"INSERT INTO versions ({_COLUMNS}, files) "
            "SELECT ?1, coalesce(max(number), 0) + 1, ?2, ?3, ?4, ?5, "
            "coalesce(max(activated), 0) + 1, ?6 FROM versions WHERE project = ?1 "
            "HAVING NOT total(number > ?7 AND digest = ?2 AND folder = ?3 AND env IS ?4)",
            (project, *identity, time.time(), create_archive(files), last_number),
        )
        return await self.get_current_version(project)

    async def activate(self, project: str, number: int | None, *, force: bool) -> Version:
        """Make version `number` current, by default the one before the current one.

        A change of environment is rejected unless `force` is true.
        """
        if number is None:
            number = (await self.get_current_version(project)).number - 1
        requested = await self._get_version(project, number)
        last = await self.get_last_active_version(project)
        if last and requested.env != last.env and not force:
            raise RefusedError(
                f"version {number} of {project} has the environment {requested.env or 'none'}, but "
                f"version {last.number} has {last.env or 'none'}. Use --force to change that too"
            )
        await self._store.execute(
            "UPDATE versions SET activated = 1 + "
            "(SELECT max(activated) FROM versions WHERE project = ?1) "
            "WHERE project = ?1 AND number = ?2",
            (project, number),
        )
        return await self.get_current_version(project)

    async def undeploy(self, project: str) -> None:
        """Leave `project` with no current version. Its versions remain, for past runs' reports."""
        await self._store.execute(
            "WITH last AS MATERIALIZED "
            "(SELECT max(activated) AS count FROM versions WHERE project = ?1) "
            "UPDATE versions SET activated = activated - count FROM last WHERE project = ?1",
            (project,),
        )

    async def open(self, project: str, number: int | None = None) -> Deployment:
        """Return version `number`, by default the current one, and extract it if necessary."""
        if number:
            version = await self._get_version(project, number)
        else:
            version = await self.get_current_version(project)
        frozen_directory = self._extraction_directory / version.digest
        if not frozen_directory.is_dir():
            query = "SELECT files FROM versions WHERE project = ? AND number = ?"
            ((archive,),) = await self._store.execute(query, (project, version.number))
            extract_archive(archive, frozen_directory)
        return Deployment(
            project, version.number, Path(version.folder), frozen_directory, version.env
        )


def _parse_version(row: tuple[Any, ...]) -> Version:
    project, number, digest, directory, env, deployed, _, is_current = row
    return Version(
        project=project,
        number=number,
        digest=digest,
        folder=directory,
        env=env,
        deployed=datetime.fromtimestamp(deployed, UTC),
        is_current=bool(is_current),
    )
