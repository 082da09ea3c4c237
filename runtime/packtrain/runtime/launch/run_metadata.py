"""The record stored in `RunStarted.request`, from which a run can be found and started again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, cast

from packtrain.errors import RefusedError
from packtrain.events import Event, RunStarted
from packtrain.model import Secret
from packtrain.model.values.serialization import UnsavedValue
from packtrain.runtime.request import Request
from packtrain.runtime.result import unwrap_secrets


@dataclass(slots=True, kw_only=True)
class RunMetadata:
    """How one attempt of a run was requested. A value that could not be stored is `Unsaved`."""

    target: str | None
    """A path or `catalog:NAME`. None for a definition that was built in Python."""
    name: str | None
    """The job or package within `target`."""
    version: int | None
    """The deployed version of the project."""
    identity: str
    inputs_digest: str
    """A digest of `env` and `parameters`."""
    trigger: str
    owner: str
    """The name of the lock file that the run's process holds."""
    has_notifications: bool
    start_time: datetime
    """The start of the first attempt."""
    scheduled_time: datetime
    env: str | None
    options: Mapping[str, Any]
    """The items of the `Request` that a resume repeats."""
    format_options: Secret | UnsavedValue | None
    parameters: Mapping[str, Any]
    replayed_parameters: Mapping[str, Any]
    """The parameters whose values cannot be obtained by loading the definitions again."""
    connection_overrides: Mapping[str, Any]
    replaced_tasks: Sequence[str]
    checkpoint_file: str | None
    """Relative to the project's directory, if it is inside it."""
    saved_checkpoint_file: str | None = None
    """The absolute path of the checkpoint file, if this attempt writes it."""
    superseded_ids: Sequence[str] = ()
    fire_timestamp: float | None = None
    """The schedule's fire time that this attempt consumes."""
    stored_key: Mapping[str, str] | None = None
    """The idempotency key of the request; see `KeyClaim.to_stored`."""

    def to_stored(self) -> dict[str, Any]:
        """Return the value of `RunStarted.request`. SQL triggers read its keys: keep them."""
        stored: dict[str, Any] = {
            "target": self.target,
            "name": self.name,
            "version": self.version,
            "identity": self.identity,
            "inputs": self.inputs_digest,
            "trigger": self.trigger,
            "owner": self.owner,
            "notifies": self.has_notifications,
            "started": self.start_time,
            "scheduled": self.scheduled_time,
            "firing": self.scheduled_time.timestamp(),
            "env": self.env,
            "options": self.options,
            "format_options": self.format_options,
            "parameters": self.parameters,
            "given": self.replayed_parameters,
            "connections": self.connection_overrides,
            "replaced": self.replaced_tasks,
            "checkpoint": self.checkpoint_file,
        }
        if self.saved_checkpoint_file:
            stored["saved_checkpoint"] = self.saved_checkpoint_file
        if self.superseded_ids:
            stored["supersedes"] = self.superseded_ids
        if self.fire_timestamp:
            stored["fire_time"] = self.fire_timestamp
        if self.stored_key:
            stored |= self.stored_key
        return stored

    @classmethod
    def from_event(cls, event: RunStarted) -> Self:
        """Parse `event.request`, which `to_stored` produced."""
        stored = event.request
        return cls(
            target=stored["target"],
            name=stored["name"],
            version=stored["version"],
            identity=stored["identity"],
            inputs_digest=stored["inputs"],
            trigger=stored["trigger"],
            owner=stored["owner"],
            has_notifications=stored["notifies"],
            start_time=stored["started"],
            scheduled_time=stored["scheduled"],
            env=stored["env"],
            options=stored["options"],
            format_options=stored["format_options"],
            parameters=stored["parameters"],
            replayed_parameters=stored["given"],
            connection_overrides=stored["connections"],
            replaced_tasks=stored["replaced"],
            checkpoint_file=stored["checkpoint"],
            saved_checkpoint_file=stored.get("saved_checkpoint"),
            superseded_ids=stored.get("supersedes", ()),
            fire_timestamp=stored.get("fire_time"),
        )

    def rebuild_request(self, overrides: Request) -> Request:
        """Return this attempt's request, updated with the non-empty items of `overrides`.

        Raise RefusedError if a connection override or task replacement was not stored and is not
        in `overrides`, since the run would otherwise use the real connection or task.
        """
        request = {**self.options, **{key: value for key, value in overrides.items() if value}}
        request["scheduled_time"] = self.scheduled_time
        connections = unwrap_secrets(self.connection_overrides) | request.get("connections", {})
        request["connections"] = connections
        if isinstance(self.format_options, Secret):
            request.setdefault("format_options", self.format_options.value)
        elif self.format_options and "format_options" not in request:
            raise RefusedError("the run's format_options were not kept; give them again")
        for name, settings in connections.items():
            if isinstance(settings, UnsavedValue):
                raise RefusedError(
                    f"the override of the connection '{name}' was not kept; give it again"
                )
        if self.replaced_tasks and "replace" not in overrides:
            raise RefusedError(
                f"the run replaced {', '.join(self.replaced_tasks)}; pass replace= again"
            )
        return cast(Request, request)


def find_first_start(events: Iterable[Event]) -> RunStarted:
    """Return the `RunStarted` of the first attempt in `events`."""
    return next(event for event in events if isinstance(event, RunStarted))


def find_last_start(events: Sequence[Event]) -> RunStarted:
    """Return the `RunStarted` of the latest attempt in `events`."""
    return find_first_start(reversed(events))
