"""Path settings. The last component may have `*` and `?`, and a final `/` means a directory."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import translate
from hashlib import blake2s
from pathlib import Path, PurePath
from typing import Annotated

from pydantic import AfterValidator

from packtrain import Context, NotFoundError, TaskError
from packtrain.contracts.network_connection import format_os_error
from packtrain.model import Text


def _validate_path(text: str) -> str:
    if not text.strip():
        raise ValueError("the path is empty")
    if re.search(r"[\0\r\n]", text):
        raise ValueError(f"the path {text!r} contains a line break or a NUL")
    return text


type PathText = Annotated[Text, AfterValidator(_validate_path)]


def has_wildcard(name: str) -> bool:
    """Return True if `name` contains `*` or `?`."""
    return "*" in name or "?" in name


def has_trailing_separator(path_text: str) -> bool:
    """Return True if `path_text` ends with a separator, and so denotes a directory."""
    return path_text.endswith(("/", "\\"))


def translate_pattern(pattern: str) -> str:
    """Return a regex for `pattern`. Brackets are literal, and only a dot matches a hidden name."""
    hidden_name_guard = "" if pattern.startswith(".") else r"(?!\.)"
    return hidden_name_guard + translate(pattern.replace("[", "[[]"))


def compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a predicate for the names that match `pattern`. It ignores case on Windows."""
    flags = re.IGNORECASE if os.name == "nt" else 0
    return re.compile(translate_pattern(pattern), flags).match


def is_pattern(path: Path) -> bool:
    """Return True if `path` has wildcards, and is not the literal name of an existing file."""
    if any(has_wildcard(parent.name) and not parent.is_dir() for parent in path.parents):
        raise TaskError(f"in {path}, only the last name may contain wildcards")
    return has_wildcard(path.name) and not os.path.lexists(path)


def expand_pattern(path: Path, *, directories: bool = False) -> list[Path]:
    """Return the sorted files, or `directories`, that match `path`.

    A `path` with no wildcards matches itself if it exists, whatever its type.
    """
    if not is_pattern(path):
        return [path] if os.path.lexists(path) else []
    is_match = compile_pattern(path.name)
    try:
        with os.scandir(path.parent) as entries:
            names = [
                entry.name
                for entry in entries
                if is_match(entry.name) and entry.is_dir() == directories
            ]
    except FileNotFoundError:
        return []
    return [path.parent / name for name in sorted(names)]


def build_not_found_error(path: Path) -> NotFoundError:
    """Return the error for a `path` that matches nothing."""
    if not path.parent.is_dir():
        return NotFoundError(f"the directory {path.parent} does not exist")
    if is_pattern(path):
        return NotFoundError(f"nothing matches {path}")
    return NotFoundError(f"{path} does not exist")


def build_exists_error(target: PurePath) -> TaskError:
    """Return the error for a `target` that exists and may not be overwritten."""
    return TaskError(f"{target} already exists; set overwrite: true to replace it")


def find_files(path: Path) -> list[Path]:
    """Return the matches of `path`. Raise if there are none, or if any is not a file."""
    with translate_os_errors(f"read {path}"):
        matches = expand_pattern(path)
        if not matches:
            raise build_not_found_error(path)
        for match in matches:
            if not match.is_file():
                raise TaskError(f"{match} is not a file")
    return matches


def find_single_file(path: Path) -> Path:
    """Return the only file that matches `path`, or raise."""
    files = find_files(path)
    if len(files) > 1:
        raise TaskError(f"expected one file, but {len(files)} match {path}")
    return files[0]


def get_temporary_name(ctx: Context) -> str:
    """Return a temporary file name for the task of `ctx`.

    It is the same in every attempt, so that a file left by a crash is overwritten.
    """
    task_digest = blake2s(ctx.path.encode(errors="replace"), digest_size=8).hexdigest()
    return f".packtrain.{ctx.run_id}.{task_digest}.tmp"


@contextmanager
def translate_os_errors(action: str) -> Iterator[None]:
    """Translate an `OSError` to a `TaskError` whose message starts with "cannot `action`"."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.EEXIST):
            reason = "a file is in the way of a directory"
        else:
            reason = format_os_error(error)
        if error.filename and str(error.filename) not in action:
            reason += f" ({error.filename})"
        raise TaskError(f"cannot {action}: {reason}") from None
