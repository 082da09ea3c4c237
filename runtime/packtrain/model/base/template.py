"""Settings in which some values are still expressions or functions."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from packtrain.model.base.error_collector import ErrorCollector
from packtrain.model.base.field_types import Deferred, is_deferred, parse_deferred
from packtrain.model.base.settings import Settings


def parse_tree(raw_value: Any) -> Any:
    """Return a deep copy of the nested `raw_value`, with every `{expr: ...}` parsed."""
    errors = ErrorCollector()

    def parse_node(node: Any, *key_path: str | int) -> Any:
        if isinstance(node, dict) and node.keys() == {"expr"}:
            with errors.capture(*key_path):
                return parse_deferred(node)
        if isinstance(node, dict):
            return {key: parse_node(value, *key_path, key) for key, value in node.items()}
        if isinstance(node, list) or type(node) is tuple:
            return [parse_node(item, *key_path, index) for index, item in enumerate(node)]
        if isinstance(node, os.PathLike):
            return os.fspath(node)
        return node

    tree = parse_node(raw_value)
    errors.raise_if_any()
    return tree


def iter_deferred(tree: Any) -> Iterator[Deferred]:
    """Yield the expressions and functions in the nested dicts and lists of `tree`."""
    if isinstance(tree, dict):
        for node in tree.values():
            yield from iter_deferred(node)
    elif isinstance(tree, list):
        for node in tree:
            yield from iter_deferred(node)
    elif is_deferred(tree):
        yield tree


def substitute_deferred(tree: Any, values: Mapping[int, Any]) -> Any:
    """Return a copy of `tree` with its deferred parts replaced from `values`, keyed by `id`."""
    if isinstance(tree, dict):
        return {key: substitute_deferred(node, values) for key, node in tree.items()}
    if isinstance(tree, list):
        return [substitute_deferred(node, values) for node in tree]
    return values.get(id(tree), tree)


class Template[S: Settings]:
    """The raw settings `tree`, validated against `settings_class` as far as possible.

    `pending` lists the expressions and functions to evaluate during the run. If there are none,
    `ready` is the validated instance.
    """

    __slots__ = ("pending", "ready", "settings_class", "tree")

    def __init__(self, settings_class: type[S], tree: Any) -> None:
        self.settings_class = settings_class
        self.tree = tree
        self.ready: S | None = None
        unevaluated_ids: set[int] = set()
        errors = ErrorCollector()
        with errors.capture():
            self.ready = settings_class.model_validate(
                tree, context={"unevaluated_ids": unevaluated_ids}
            )
        self.pending = [part for part in iter_deferred(tree) if id(part) not in unevaluated_ids]
        if self.pending:
            self.ready = None
            # An error on a value that contains an expression is checked after evaluation.
            errors[:] = [
                error
                for error in errors
                if not self._needs_evaluation(error.value, unevaluated_ids)
            ]
        errors.raise_if_any()

    @staticmethod
    def _needs_evaluation(tree: Any, unevaluated_ids: set[int]) -> bool:
        return any(id(part) not in unevaluated_ids for part in iter_deferred(tree))


class Action:
    """The work of a plugin's task: the type key `kind` and the raw or validated `settings`.

    `task_type` is the class, if Python code provided it. Otherwise it is looked up by `kind`.
    """

    __slots__ = ("_template", "kind", "settings", "task_type")

    def __init__(self, kind: str, settings: Any, task_type: type[Settings] | None = None) -> None:
        self.kind = kind
        self.task_type = task_type
        if not isinstance(settings, Settings):
            settings = parse_tree(settings)
        self.settings: Any = settings
        self._template: Template[Any] | None = None

    def get_cached_template(self, task_type: object) -> Template[Any] | None:
        """Return the cached template if it was built for `task_type`, or else None."""
        template = self._template
        if template and template.settings_class is task_type:
            return template
        return None

    def get_template[S: Settings](self, task_type: type[S]) -> Template[S]:
        """Return the template of the settings for `task_type`, which is built on first use."""
        self._template = self.get_cached_template(task_type) or Template(task_type, self.settings)
        return self._template

    def __repr__(self) -> str:
        return f"Action({self.kind!r}, ...)"
