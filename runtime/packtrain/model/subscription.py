"""A project's named subscribers."""

from packtrain.model.base.definition import Definition
from packtrain.model.key_types import NameList, Tree


class SubscriptionDefinition(Definition):
    """The plugin `subscriber` with its `settings`, and the `events` and `path` that it receives."""

    short_form = "subscriber"

    subscriber: str
    settings: Tree = None
    events: NameList = ()
    path: str | None = None
