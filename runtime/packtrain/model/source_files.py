"""The rule for which of a project's SQL files a deployed version contains."""

from pathlib import Path

SQL_SUFFIXES = (".sql", ".ddl", ".dml", ".psql", ".pgsql", ".tsql")
CATALOG_SUFFIX = "-catalog"
"""Added to the name of a state file, it names the directory of the unpacked versions."""


def is_source_directory(directory: Path) -> bool:
    """Return False if `directory` is hidden, a symbolic link, or has libraries or versions."""
    if directory.name.startswith(".") or directory.name == "node_modules":
        return False
    state_file = directory.parent / directory.name.removesuffix(CATALOG_SUFFIX)
    if state_file.is_file():
        return False
    return not directory.is_symlink() and not (directory / "pyvenv.cfg").exists()


def is_deployable_sql_file(project_directory: Path, relative_path: Path) -> bool:
    """Return True if deploying `project_directory` freezes the file at `relative_path` in it."""
    directories = (project_directory / parent for parent in relative_path.parents[:-1])
    has_sql_suffix = relative_path.suffix.lower() in SQL_SUFFIXES
    return has_sql_suffix and all(map(is_source_directory, directories))
