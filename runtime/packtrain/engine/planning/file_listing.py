"""The files that a foreach loop's pattern matches."""

import glob
import os
import re
from fnmatch import translate
from itertools import takewhile
from pathlib import Path

from packtrain.contracts import FileListing
from packtrain.errors import NotFoundError
from packtrain.model.path_mapping import PathResolver


def split_pattern(locator: PathResolver, pattern: str) -> tuple[str, list[str]]:
    """Return the wildcard-free directory prefix of `pattern`, and the remaining segments.

    Raise `NotFoundError` if that directory does not exist.
    """
    if locator.locate(pattern).is_dir():
        return pattern, ["*"]
    separator = r"[\\/]" if os.name == "nt" or locator.uses_windows_rules(pattern) else "/"
    parts = re.split(f"(?<={separator})", pattern)
    prefix = "".join(takewhile(lambda part: "*" not in part and "?" not in part, parts[:-1]))
    base = locator.locate(prefix or ".")
    if not base.is_dir():
        raise NotFoundError(f"the directory {base} does not exist")
    return prefix, list(filter(None, re.split(separator, pattern[len(prefix) :])))


def list_matching_files(locator: PathResolver, pattern: str) -> list[str]:
    """Return the sorted paths of the files that match `pattern`, resolved with `locator`."""
    directory, parts = split_pattern(locator, pattern)
    base = locator.locate(directory or ".")
    if not locator.uses_windows_rules(pattern):
        return [str(base / name) for name in sorted(_glob_files(base, parts))]
    name_pattern = _compile_windows_pattern(parts[-1])
    names = [Path(name).parts for name in _glob_files(base, [*parts[:-1], "*"])]
    # Use the package's prefix and separator, since its expressions may parse the paths.
    separator = "\\" if "\\" in directory or "/" not in directory else "/"
    prefix = directory.rstrip("\\/") + separator if directory else ""
    paths = [prefix + separator.join(name) for name in names if name_pattern.match(name[-1])]
    return sorted(paths, key=str.upper)


def describe_listing(locator: PathResolver, pattern: str) -> FileListing:
    """Return the listing that covers the files that `list_matching_files` finds for `pattern`."""
    directory, parts = split_pattern(locator, pattern)
    base = locator.locate(directory or ".").resolve()
    expression = _translate_parts(parts, uses_windows_rules=locator.uses_windows_rules(pattern))
    return FileListing(str(base), expression, is_recursive=len(parts) > 1 or "**" in parts)


def describe_linked_directories(
    locator: PathResolver, pattern: str, files: list[str]
) -> list[FileListing]:
    """Return a listing for each directory of `files` that is reached through a symbolic link."""
    directory, parts = split_pattern(locator, pattern)
    base = locator.locate(directory or ".")
    real_base = base.resolve()
    expression = _translate_parts(
        parts[-1:], uses_windows_rules=locator.uses_windows_rules(pattern)
    )
    return [
        FileListing(str(parent.resolve()), expression)
        for parent in {locator.locate(file).parent for file in files}
        if os.path.relpath(parent.resolve(), real_base) != os.path.relpath(parent, base)
    ]


def _translate_parts(parts: list[str], *, uses_windows_rules: bool) -> str:
    """Return a regular expression for the relative paths that the pattern `parts` match."""
    escaped_parts = [part.replace("[", "[[]") for part in parts]
    if not uses_windows_rules:
        return glob.translate("/".join(escaped_parts), recursive=True)
    any_file = glob.translate("/".join([*escaped_parts[:-1], "*"]), recursive=True)
    name = _compile_windows_pattern(parts[-1]).pattern
    return rf"(?={any_file})(?:.*[\\/])?(?![^\\/]*[\\/])(?i:{name})"


def _glob_files(base: Path, parts: list[str]) -> list[str]:
    # Only * and ? are wildcards, since brackets do occur in file names.
    pattern = "/".join(parts).replace("[", "[[]")
    names = glob.glob(pattern, root_dir=base, recursive=True)  # noqa: PTH207
    return [name for name in names if (base / name).is_file()]


def _compile_windows_pattern(pattern: str) -> re.Pattern[str]:
    """Compile the file name `pattern` with Windows semantics.

    `*.*` matches names without a dot, and a three-character extension also matches four characters.
    """
    pattern = pattern.replace("[", "[[]")
    alternatives = [pattern.removesuffix(".*")]
    if re.search(r"\*.*\.\w{3}$", pattern):
        alternatives.append(pattern + "[!.]")
    return re.compile("|".join(map(translate, [pattern, *alternatives])), re.IGNORECASE)
