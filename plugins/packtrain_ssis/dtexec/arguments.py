"""Splits dtexec's command line into options and their values."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from packtrain.errors import PacktrainError, find_closest_name
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.project_files import read_file
from packtrain_tasks.process.process_runner import split_command_line

type Arity = Literal["none", "one", "optional", "pairs", "two optional"]
_MAX_COMMAND_FILES = 20
_SECRET_OPTIONS = ("Password", "DEcrypt")


class UsageError(PacktrainError):
    """The dtexec command line is invalid."""


class Option(NamedTuple):
    """One command-line option: its full lower-case `name` and its raw `values`."""

    name: str
    values: tuple[str, ...]


# Each name up to its last capital letter is the shortest accepted abbreviation.
_OPTIONS: dict[str, Arity] = {
    "File": "one", "SQl": "one", "Dts": "one", "ISSERVER": "one", "PROJect": "one",
    "PACKage": "one", "SERver": "one", "User": "one", "Password": "one", "ENVreference": "one",
    "DEcrypt": "one", "SET": "one", "PARameter": "one", "CONNection": "pairs",
    "CONFigfile": "one", "CHECKFile": "optional", "CHECKPointing": "optional",
    "REStart": "optional", "VAlidate": "none", "Warnaserror": "none", "Maxconcurrent": "one",
    "REPorting": "one", "CONSolelog": "two optional", "Logger": "one", "VLOG": "optional",
    "SUm": "none", "COMmandfile": "one", "REM": "one", "VERIFYBuild": "one",
    "VERIFYPackageid": "one", "VERIFYVersionid": "one", "VERIFYSigned": "none", "DUMP": "one",
    "DUMPONERROR": "none", "X86": "none", "CAllerinfo": "one", "Help": "optional", "?": "optional",
}  # fmt: skip


def _match_option(word: str) -> str | None:
    """Return the key of `_OPTIONS` that `word` abbreviates, or None."""
    if word[:1] not in ("/", "-"):
        return None
    requested = word[1:].casefold()
    for name in _OPTIONS:
        shortest = name.rstrip("abcdefghijklmnopqrstuvwxyz").casefold()
        if requested.startswith(shortest) and name.casefold().startswith(requested):
            return name
    return None


def takes_secret(word: str) -> bool:
    """Return whether `word` is an option whose value is a password."""
    return _match_option(word) in _SECRET_OPTIONS


def is_help_requested(arguments: Sequence[str]) -> bool:
    """Return whether `arguments` contain `/Help` or `/?`, other than as a password."""
    previous = ""
    for word in arguments:
        if _match_option(word) in ("Help", "?") and not takes_secret(previous):
            return True
        previous = word
    return False


def unquote(text: str) -> str:
    """Strip from `text` the quotes that scripts add for dtexec, not the shell, to remove."""
    text = text.strip()
    while len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1].replace('""', '"').replace('\\"', '"').strip()
    return text


def split_pair(option: str, text: str) -> tuple[str, str]:
    """Split `text`, the `name;value` of `option`. Either part, or the whole, may be quoted."""
    pattern = re.compile(r'("[^"]*"|[^;"]*);(.*)', re.DOTALL)
    match = pattern.fullmatch(text) or pattern.fullmatch(unquote(text))
    if not match:
        raise UsageError(f"/{option} takes name;value")
    return unquote(match[1]), unquote(match[2])


def read_options(arguments: Iterable[str], locate: Callable[[str], Path]) -> list[Option]:
    """Return the options in `arguments` in order, with each `/CommandFile` expanded.

    `locate` resolves the path of a command file.
    """
    words = deque(arguments)
    options = []
    command_file_count = 0
    while words:
        word = words.popleft()
        name = _match_option(word)
        if not name:
            raise UsageError(_describe_unknown_option(word))
        values = _take_values(name, words)
        if name == "COMmandfile":
            command_file_count += 1
            if command_file_count > _MAX_COMMAND_FILES:
                raise UsageError("command files name each other without end")
            command_file = locate(unquote(values[0]))
            words.extendleft(reversed(_read_command_file(command_file)))
        else:
            options.append(Option(name.casefold(), values))
    return options


def _describe_unknown_option(word: str) -> str:
    if not re.fullmatch(r"[/-]+\w+", word):  # Do not print it: it may be part of a password.
        return "an argument stands where an option should; put quotes around one that has spaces"
    suggestion = find_closest_name(word.lstrip("/-"), (name.capitalize() for name in _OPTIONS))
    return f'Option "{word}" is not valid' + (
        f"; did you mean /{suggestion}?" if suggestion else "."
    )


def _take_values(name: str, words: deque[str]) -> tuple[str, ...]:
    """Remove the values of the option `name` from the start of `words`, and return them."""
    min_count, max_count = {
        "none": (0, 0),
        "one": (1, 1),
        "optional": (0, 1),
        "two optional": (0, 2),
        "pairs": (1, 1000),
    }[_OPTIONS[name]]
    values = []
    if words and name in _SECRET_OPTIONS:
        values.append(words.popleft())  # A password may look like an option.
    while words and len(values) < max_count and not _match_option(words[0]):
        if len(values) >= min_count and re.fullmatch(r"[/-]\w+", words[0]):  # A misspelled option.
            break
        values.append(words.popleft())
    if len(values) < min_count:
        raise UsageError(f"/{name.capitalize()} needs an argument")
    return tuple(values)


def _read_command_file(file: Path) -> list[str]:
    try:
        content = read_file(file)
        is_utf16 = content.startswith(codecs.BOM_UTF16_LE)
        lines = content.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    except (UnsupportedError, UnicodeError) as error:
        raise UsageError(f"cannot read the command file {file}: {error}") from None
    return [
        word
        for line in lines
        if not re.match(r"(?i)\s*[/-]rem\b", line)
        for word in split_command_line(line)
    ]
