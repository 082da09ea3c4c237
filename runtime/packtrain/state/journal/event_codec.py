"""The JSON form of events in the journal and in checkpoint files. Default values are omitted."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any, NamedTuple

from packtrain import events
from packtrain.errors import Problem
from packtrain.model import Secret
from packtrain.model.values.serialization import UnsavedValue, decode_value, encode_value
from packtrain.state.secret_cipher import NullCipher, SecretCipher

# The stored key of every event field. When a field is renamed, its key must stay: existing files,
# the triggers in `migrations` and several queries contain it.
_KEYS_BY_FIELD = frozendict(
    absorbed="absorbed",
    after="after",
    attempt="attempt",
    attempts="attempts",
    comment="comment",
    committed="committed",
    counted_up_to="counted_up_to",
    counts="counts",
    database="database",
    deadline="deadline",
    decision_time="decision_time",
    done="done",
    duration="duration",
    error="error",
    fields="fields",
    files="files",
    fingerprint="fingerprint",
    has_added_rows="has_added_rows",
    has_autocommitted="has_autocommitted",
    has_written="has_written",
    is_approved="is_approved",
    is_repeat="is_repeat",
    job="job",
    key="key",
    kind="kind",
    level="level",
    loaded_tables="loaded_tables",
    message="message",
    name="name",
    notify="notify",
    on_resume="on_resume",
    parameters="parameters",
    path="path",
    problems="problems",
    project="project",
    request="request",
    run="run",
    signal="signal",
    signals="signals",
    static_path="static_path",
    status="status",
    time="time",
    transaction="transaction",
    value="value",
    variables="variables",
    wait="wait",
    wait_id="wait_id",
    writes="writes",
)
_FIELDS_BY_KEY = frozendict({key: name for name, key in _KEYS_BY_FIELD.items()})

CLASSES_BY_NAME: Mapping[str, type[events.Event]] = {
    cls.event: cls
    for cls in vars(events).values()
    if isinstance(cls, type) and issubclass(cls, events.Event) and "event" in vars(cls)
}
_BASE_FIELD_COUNT = len(fields(events.Event))

# Mappings in a request that are encoded item by item, so one unserializable value loses no other.
_REQUEST_MAPPING_KEYS = ("parameters", "given", "connections")

type _Converter = Callable[[Any], Any]


class _StoredField(NamedTuple):
    name: str
    key: str
    default: Any
    encoder: _Converter | None


class EventCodec:
    """Converts between events and JSON-compatible dictionaries. `cipher` encrypts their secrets."""

    def __init__(self, cipher: SecretCipher | NullCipher) -> None:
        self._cipher = cipher
        self._encoders_by_key: dict[str, _Converter] = {
            "database": self._encode_mapping,
            "decision_time": datetime.timestamp,
            "error": _encode_failure,
            "files": self._encode_value,
            "problems": _encode_problems,
            "request": self._encode_request,
            "signals": self._encode_signals,
            "value": self._encode_value,
            "variables": self._encode_mapping,
            "writes": self._encode_writes,
        }
        self._decoders_by_key: dict[str, _Converter] = {
            "after": tuple,
            "attempts": _decode_attempts,
            "database": self._decode_mapping,
            "decision_time": _decode_time,
            "error": decode_failure,
            "files": self._decode_value,
            "problems": _decode_problems,
            "request": self._decode_request,
            "signals": self._decode_signals,
            "time": _decode_time,
            "value": self._decode_value,
            "variables": self._decode_mapping,
            "writes": self._decode_writes,
        }
        self._fields_by_class = {
            cls: self._list_stored_fields(cls) for cls in CLASSES_BY_NAME.values()
        }

    def encode(self, event: events.Event) -> dict[str, Any]:
        """Return the stored form of `event`. An unserializable value is stored as `Unsaved`."""
        timestamp = event.time.timestamp()
        body = {"event": event.event, "run": event.run, "path": event.path, "time": timestamp}
        for name, key, default, encoder in self._fields_by_class[type(event)]:
            value = getattr(event, name)
            if value is not default and value != default:
                body[key] = encoder(value) if encoder else value
        return body

    def decode(self, body: Mapping[str, Any], sequence: int | None = None) -> events.Event:
        """Return the event stored as `body` in the journal row with the id `sequence`, if any.

        Raise KeyError, TypeError or ValueError if `body` is invalid.
        """
        arguments: dict[str, Any] = {"sequence": sequence}
        for key, value in body.items():
            if key != "event":
                decoder = self._decoders_by_key.get(key)
                arguments[_FIELDS_BY_KEY[key]] = decoder(value) if decoder else value
        return CLASSES_BY_NAME[body["event"]](**arguments)

    def _list_stored_fields(self, cls: type[events.Event]) -> list[_StoredField]:
        stored_fields = []
        for field in fields(cls)[_BASE_FIELD_COUNT:]:
            key = _KEYS_BY_FIELD[field.name]
            encoder = self._encoders_by_key.get(key)
            stored_fields.append(_StoredField(field.name, key, field.default, encoder))
        return stored_fields

    def _encode_value(self, value: Any) -> Any:
        try:
            return encode_value(value, self._cipher.encrypt)
        except TypeError, RecursionError:
            return encode_value(UnsavedValue())

    def _decode_value(self, stored_value: Any) -> Any:
        value = decode_value(stored_value, self._cipher.decrypt)
        if isinstance(value, Secret) and isinstance(value.value, UnsavedValue):
            return value.value
        return value

    def _encode_mapping(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._encode_value(value) for key, value in mapping.items()}

    def _decode_mapping(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._decode_value(value) for key, value in mapping.items()}

    def _encode_writes(self, writes: Iterable[events.Write]) -> list[events.Write]:
        """Each write is stored as a JSON array, in the order of the fields of `Write`."""
        return [write._replace(value=self._encode_value(write.value)) for write in writes]

    def _decode_writes(self, rows: Iterable[list[Any]]) -> tuple[events.Write, ...]:
        return tuple(
            events.Write(scope, name, self._decode_value(value), writer, is_overwrite)
            for scope, name, value, writer, is_overwrite in rows
        )

    def _encode_signals(self, signals: Iterable[events.PendingSignal]) -> list[Any]:
        return [signal._replace(payload=self._encode_value(signal.payload)) for signal in signals]

    def _decode_signals(self, rows: Iterable[list[Any]]) -> tuple[events.PendingSignal, ...]:
        return tuple(
            events.PendingSignal(sender, name, key, self._decode_value(payload))
            for sender, name, key, payload in rows
        )

    def _encode_request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        encoded = dict(request)
        for key, value in request.items():
            if not value or type(value) is str:
                continue
            if key in _REQUEST_MAPPING_KEYS:
                encoded[key] = self._encode_mapping(value)
            else:
                encoded[key] = self._encode_value(value)
        return encoded

    def _decode_request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        decoded = {}
        for key, value in request.items():
            if key in _REQUEST_MAPPING_KEYS:
                decoded[key] = self._decode_mapping(value)
            else:
                decoded[key] = self._decode_value(value)
        return decoded


def _decode_time(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def _decode_attempts(rows: Iterable[list[Any]]) -> tuple[events.OpenAttempt, ...]:
    return tuple(map(events.OpenAttempt._make, rows))


def _encode_failure(failure: events.Failure) -> dict[str, Any]:
    return {
        "path": failure.path,
        "type": failure.type,
        "message": failure.message,
        "traceback": failure.traceback,
    }


def decode_failure(body: Mapping[str, Any]) -> events.Failure:
    """Return the failure that is stored as `body`."""
    return events.Failure(
        path=body["path"],
        type=body["type"],
        message=body["message"],
        traceback=body.get("traceback"),
    )


def _encode_problems(problems: Iterable[Problem]) -> list[dict[str, Any]]:
    return [
        {
            "message": problem.message,
            "path": problem.path,
            "file": problem.file,
            "line": problem.line,
            "severity": problem.severity,
            "is_passing": problem.is_transient,
        }
        for problem in problems
    ]


def _decode_problems(bodies: Iterable[Mapping[str, Any]]) -> tuple[Problem, ...]:
    return tuple(
        Problem(
            message=body["message"],
            path=body["path"],
            file=body["file"],
            line=body["line"],
            severity=body["severity"],
            is_transient=body.get("is_passing", False),
        )
        for body in bodies
    )
