"""Checking a signal's payload against the parameters of the jobs that it triggers."""

from collections.abc import Mapping
from typing import Any, TypedDict

from packtrain.errors import RefusedError, format_unknown_name
from packtrain.expressions import coerce, parse_type


class PayloadRules(TypedDict):
    """The parameters of one job. It is stored, so a sender need not load the job's project."""

    job: str
    types: dict[str, str | None]
    required: list[str]


def check_payload(name: str, payload: Mapping[str, Any], all_rules: list[PayloadRules]) -> None:
    """Raise RefusedError unless `payload` can start each job in `all_rules`.

    Every key must be a parameter of at least one of them.
    """
    if not all_rules:
        return
    known_names = {key for rules in all_rules for key in rules["types"]}
    for key in payload:
        if key not in known_names:
            problem = format_unknown_name("parameter", key, sorted(known_names))
            raise RefusedError(f"the signal '{name}' cannot start {all_rules[0]['job']}: {problem}")
    for rules in all_rules:
        problem = _find_problem(payload, rules)
        if problem:
            raise RefusedError(f"the signal '{name}' cannot start {rules['job']}: {problem}")


def _find_problem(payload: Mapping[str, Any], rules: PayloadRules) -> str:
    for key in rules["required"]:
        if key not in payload:
            return f"the parameter '{key}' is required"
    for key, value in payload.items():
        type_name = rules["types"].get(key)
        try:
            if type_name:
                coerce(value, parse_type(type_name))
        except ValueError:  # its message would show the value, which may be a secret
            return f"the value of the parameter '{key}' is not a valid {type_name}"
    return ""
