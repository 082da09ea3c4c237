"""A checksum of what a task does, with which a resume detects that finished work was edited.

Journals store it, so any change to the canonical text blocks the resume of existing runs.
"""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from packtrain.model.base.definition import Definition
from packtrain.model.base.field_types import Computed
from packtrain.model.base.settings import Settings
from packtrain.model.base.template import Action

# These specify how or where the work is done, not what it is.
_IGNORED_FIELDS = {
    "place",
    "description",
    "executor",
    "password",
    "parallel",
    "if_empty",
    "package",
}


def compute_fingerprint(value: Any) -> int:
    """Return a checksum of `value` that is the same in every process and release."""
    return zlib.crc32(_to_canonical_text(value).encode(errors="replace"))


def _to_canonical_text(value: Any) -> str:
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, Action):
        return f"{value.kind}:{_to_canonical_text(value.settings)}"
    if isinstance(value, partial):
        return _to_canonical_text(value.func)
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Settings):
        # Only explicitly set fields count, so that a later release may add settings.
        is_definition = isinstance(value, Definition)
        field_names = value.model_fields_set
        if is_definition:
            field_names = field_names - _IGNORED_FIELDS
        fields = {key: getattr(value, key) for key in field_names}
        if is_definition and "tasks" in fields:  # each task has a separate fingerprint
            fields["tasks"] = sorted(fields["tasks"])
        return _to_canonical_text(fields)
    if isinstance(value, Mapping):
        if "expr" in value:
            # A derived column was once always lenient, so adding that key is not an edit.
            value = {key: item for key, item in value.items() if key != "lenient"}
        return str(sorted((str(key), _to_canonical_text(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return str(list(map(_to_canonical_text, value)))
    if isinstance(value, Computed):
        return _to_canonical_text(value.formula)
    if " at 0x" in repr(value):  # a memory address differs between processes
        return type(value).__qualname__
    return repr(value)
