"""Resolving the paths in a package, which may be Windows paths, to paths on this machine."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packtrain.errors import NotFoundError, TaskError

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:(?:[\\/]|$)|\\\\")
# A drive has one letter. One slash suffices, since `Path` collapses the two of a URL.
_URL_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


class UnmappedPathError(NotFoundError):
    """A Windows path has no mapping, and this machine does not run Windows."""


def _split_path(path: str) -> list[str]:
    """Split `path` at either separator. The first part of an absolute path is empty."""
    first_part, *other_parts = re.split(r"[\\/]", path)
    return [first_part, *filter(None, other_parts)]


@dataclass(frozen=True, slots=True)
class PathResolver:
    """Resolves paths, replacing each prefix in `map_paths` by its local directory."""

    base_directory: Path
    """The base directory of relative paths."""
    map_paths: Mapping[str, str] | None = None
    windows_paths: bool = False
    is_confined: bool = False
    """If true, paths outside the target directories of `map_paths` are rejected."""

    def locate(self, path: str | Path) -> Path:
        """Return the local path for `path`. Only a string is mapped; a `Path` is already local."""
        local_path = None
        if isinstance(path, str):
            local_path = self.apply_mapping(path)
        if local_path is None:
            local_path = self._resolve_unmapped(path)
        if self.is_confined and not any(
            map(local_path.resolve().is_relative_to, self._mapped_directories)
        ):
            raise TaskError(f"{path} is outside the mapped folders; add it with --map-path")
        return local_path

    def apply_mapping(self, path: str) -> Path | None:
        """Map `path` by the longest matching prefix, in any case and separators, or return None."""
        if not self.map_paths:
            return None
        parts = _split_path(path)
        folded_parts = [part.casefold() for part in parts]
        for prefix in sorted(self.map_paths, key=lambda prefix: -len(_split_path(prefix))):
            prefix_parts = _split_path(prefix.casefold())
            if folded_parts[: len(prefix_parts)] == prefix_parts:
                target = self._resolve_native(self.map_paths[prefix])
                return _join_ignoring_case(target, parts[len(prefix_parts) :])
        return None

    def uses_windows_rules(self, path: str) -> bool:
        """Return whether `path` follows Windows' rules: either separator, and any case."""
        return self.windows_paths or self.apply_mapping(path) is not None

    @property
    def _mapped_directories(self) -> list[Path]:
        targets = (self.map_paths or {}).values()
        return [self._resolve_native(target).resolve() for target in targets]

    def _resolve_native(self, path: str | Path) -> Path:
        return self.base_directory / Path(path).expanduser()

    def _resolve_unmapped(self, path: str | Path) -> Path:
        if url := _URL_SCHEME.match(str(path)):
            # The rest of the URL is omitted, since it may contain credentials.
            raise TaskError(
                f"the URL scheme '{url[1]}' is not supported in a file path; use a local path, "
                "and copy the file with a 'transfer', 'http' or 'process' task"
            )
        if isinstance(path, Path) or os.name == "nt":
            return self._resolve_native(path)
        if _WINDOWS_ROOT.match(path):
            raise UnmappedPathError(
                f"{path} is a Windows path; map its directory with --map-path FROM=TO"
            )
        if not self.windows_paths:
            return self._resolve_native(path)
        first_part, *other_parts = _split_path(path)
        is_rooted = bool(path) and not first_part
        return _join_ignoring_case(
            Path("/") if is_rooted else self.base_directory, [first_part, *other_parts]
        )


def _join_ignoring_case(path: Path, names: list[str]) -> Path:
    """Append `names` to `path`, in the case of the existing directory entries."""
    for name in names:
        matches = []
        with suppress(OSError, ValueError):  # the caller reports it when opening the path
            if not os.path.lexists(path / name):
                entries = os.listdir(path)  # noqa: PTH208
                matches = [entry for entry in entries if entry.casefold() == name.casefold()]
        if len(matches) > 1:
            raise TaskError(f"{path} has several names that differ from '{name}' only in case")
        path /= matches[0] if matches else name
    return path
