"""The checkpoint file format: a readable summary, followed by the events that a resume replays."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain import system
from packtrain.errors import RefusedError

FORMAT_VERSION = 1
_VERSION_KEY = "packtrain_checkpoint"
_REQUIRED_KEYS = ("package", "run", "status", "parameters", "finished", "journal")


def read_checkpoint(file: Path) -> dict[str, Any] | None:
    """Return the content of the checkpoint `file`, or None if it does not exist.

    Raise RefusedError if it is unreadable, incomplete, of a newer format or not a checkpoint.
    """
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise RefusedError(f"the checkpoint file {file} cannot be read: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get(_VERSION_KEY), int):
        raise RefusedError(f"{file} is not a checkpoint file; it was not modified")
    if content[_VERSION_KEY] > FORMAT_VERSION:
        raise RefusedError(f"{file} was written by a newer packtrain; upgrade to resume from it")
    for key in _REQUIRED_KEYS:
        if key not in content:
            raise RefusedError(f"the checkpoint file {file} is damaged: it lacks '{key}'")
    return content


def write_checkpoint(file: Path, summary: Mapping[str, Any], journal: list[Any]) -> None:
    """Replace `file` atomically with an indented `summary` and one line per `journal` event."""
    header = json.dumps({_VERSION_KEY: FORMAT_VERSION, **summary}, indent=2).removesuffix("\n}")
    event_lines = ",\n    ".join(map(json.dumps, journal))
    text = f'{header},\n  "journal": [\n    {event_lines}\n  ]\n}}\n'
    system.write_atomically(file, text.encode())
