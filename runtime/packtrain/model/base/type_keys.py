"""Finding the key that names a task's type, among those that are not common to all tasks."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from packtrain.errors import find_closest_name
from packtrain.model.base.error_collector import ErrorCollector, format_unknown_key


class TypeKeys(NamedTuple):
    """The keys that can name a task's type, and a function that returns a task's other keys."""

    built_in_types: Collection[str]
    installed_types: Collection[str] | None
    """None for a task built in Python, whose type is looked up only when it runs."""
    get_common_keys: Callable[[], list[str]]

    @property
    def _all_types(self) -> list[str]:
        return [*self.built_in_types, *(self.installed_types or ())]

    def find_type_key(self, keys: Collection[str], errors: ErrorCollector) -> str | None:
        """Return the one type key in `keys`. Otherwise add to `errors` and return None."""
        type_keys = self._filter_type_keys(keys)
        self.reject_keys([key for key in keys if key not in type_keys], errors)
        if len(type_keys) > 1:
            errors.add(f"a task has one type, but this has {' and '.join(type_keys)}", type_keys[1])
        elif not keys:
            errors.add(
                f"the task has no type; give it one key such as {', '.join(self._all_types)}"
            )
        if len(type_keys) == 1:
            return type_keys[0]
        return None

    def reject_keys(self, keys: Iterable[str], errors: ErrorCollector) -> None:
        """Add an unknown-key error to `errors` for each of `keys`."""
        for key in keys:
            errors.add(format_unknown_key(key, self.get_common_keys() + self._all_types), key)

    def _filter_type_keys(self, keys: Collection[str]) -> list[str]:
        if self.installed_types is not None:
            return [
                key for key in keys if key in self.built_in_types or key in self.installed_types
            ]
        if len(keys) == 1:
            return list(keys)
        built_in_keys = [key for key in keys if key in self.built_in_types]
        return built_in_keys or [
            key for key in keys if not find_closest_name(key, self.get_common_keys())
        ]
