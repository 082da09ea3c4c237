"""Substituting the source of a `read` step, for the run option `replace`."""

import os
from typing import Any

from packtrain_flow.definition.step_definition import get_type_keys
from packtrain_flow.files import Notation

_KEYS_OF_ALL_SOURCES = frozenset({"columns", "batch_rows", "on_error", *Notation.model_fields})


def replace_source(raw_step: Any, replacement: Any) -> dict[str, Any]:
    """Return `raw_step` reading `replacement`: a step, a file's path, a function, or rows.

    Unless that is a step, the declared columns and error handling still apply.
    """
    [type_key] = get_type_keys(raw_step)
    if type_key != "read":
        raise ValueError(f"only a read step can be replaced, and this is a {type_key} step")
    if get_type_keys(replacement) == ["read"]:
        return dict(replacement)
    settings = raw_step["read"]
    if not isinstance(settings, dict) or settings.keys() == {"expr"}:
        settings = {"file": settings}
    is_file = isinstance(replacement, str | os.PathLike)
    if not (is_file and "file" in settings):
        settings = {key: value for key, value in settings.items() if key in _KEYS_OF_ALL_SOURCES}
    if is_file:
        source = {"file": replacement}
    elif callable(replacement):
        source = {"function": replacement}
    else:
        source = {"rows": replacement}
    return {**raw_step, "read": settings | source}
