"""Checks that a step names exactly one source or target, and only the keys that apply to it."""

from collections.abc import Set

from packtrain.model import Settings


def get_location_key(settings: Settings, *keys: str) -> str:
    """Return the one of `keys`, such as "file" or "table", that is set in `settings`.

    Raise `ValueError` unless exactly one is set, or if a table or query has no `connection`.
    """
    set_keys = [key for key in keys if getattr(settings, key) is not None]
    if len(set_keys) != 1:
        message = f"expected one of {', '.join(map(repr, keys[:-1]))} or {keys[-1]!r}"
        if set_keys:
            message += f", not {' and '.join(set_keys)}"
        raise ValueError(message)
    location_key = set_keys[0]
    if location_key in ("table", "query") and getattr(settings, "connection", None) is None:
        raise ValueError(f"a {location_key} needs a 'connection'")
    return location_key


def reject_inapplicable_keys(settings: Settings, location_key: str, allowed_keys: Set[str]) -> None:
    """Raise `ValueError` if `settings` sets a key other than `location_key` and `allowed_keys`."""
    keys = sorted(settings.model_fields_set - allowed_keys - {location_key})
    if keys:
        raise ValueError(f"{', '.join(map(repr, keys))} cannot be used with a {location_key}")
