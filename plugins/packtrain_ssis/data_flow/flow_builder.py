"""Builds the steps of a flow, allocates their names, and tracks the columns between them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from packtrain_ssis.data_flow.component_model import Column, Component, Port
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import RawSettings

_NO_BRACKETS = str.maketrans("[]", "()")
_ERROR_ROLES = {"1": "code", "2": "position"}


ERROR_COLUMNS = ("error_source", "error_line", "error_column", "error_reason")
_RESERVED_NAMES = {"expr", "on_error", "errors", *ERROR_COLUMNS}


class NameAllocator:
    """Allocates unique names for steps, cases or columns, excluding those in `taken`.

    Unlike SSIS, a flow ignores case and whitespace in names, and reserves some names.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._names_by_key = {_normalize_name(name): name for name in taken}
        self._last_suffixes: dict[str, int] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names_by_key.values())

    def allocate(self, preferred_name: str) -> str:
        """Allocate and return `preferred_name`, with a numeric suffix if it is unavailable."""
        base_name = preferred_name.strip() or "unnamed"
        name = base_name
        key = _normalize_name(name)
        while key in self._names_by_key or key in _RESERVED_NAMES:
            self._last_suffixes[base_name] = self._last_suffixes.get(base_name, 1) + 1
            name = f"{base_name} {self._last_suffixes[base_name]}"
            key = _normalize_name(name)
        self._names_by_key[key] = name
        return name


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())


class Field(NamedTuple):
    """A column in a `Stream`."""

    name: str
    """The column's name in the flow, where names are unique."""
    column: Column
    """The SSIS output column that created it."""


class Stream:
    """The columns on a path, which SSIS identifies by lineage id and a flow by name.

    `outlet` is the step output that produces the rows, and `fields` is keyed by lineage id.
    """

    def __init__(self, outlet: str = "", names: Iterable[str] = ()) -> None:
        self.outlet = outlet
        self.names = NameAllocator(names)
        """The name of every column in the flow, which may carry more columns than SSIS does."""
        self.fields: dict[str, Field] = {}

    def fork(self, outlet: str) -> Self:
        """Return a copy with the same columns, produced by `outlet`."""
        result = type(self)(outlet, self.names)
        result.fields = dict(self.fields)
        return result

    def reserve_name(self, name: str) -> str:
        """Allocate and return a unique column name based on `name`, without adding a field."""
        return self.names.allocate(name.translate(_NO_BRACKETS))

    def add(self, column: Column) -> str:
        """Add a field for `column`, and return its unique name."""
        return self.bind(column, self.reserve_name(column.name))

    def bind(self, column: Column, name: str) -> str:
        """Map the output `column` to the existing flow column `name`, and return `name`."""
        self.fields[column.lineage] = Field(name, column)
        return name

    def find(self, lineage: str, referrer: Column | Port) -> Field:
        """Return the field for `lineage`, or raise `UnsupportedError` at `referrer`."""
        if lineage not in self.fields:
            raise referrer.node.create_error(
                f"'{referrer.name}' needs a column that its input lacks: {lineage}"
            )
        return self.fields[lineage]

    def __getitem__(self, column: Column) -> Field:
        return self.find(column.lineage, column)


class ErrorCodes(NamedTuple):
    """The ErrorCode values that a type of component reports for an error and a truncation."""

    error: int = -1071607767
    truncation: int = -1071607766


class FlowBuilder:
    """Collects the raw settings of `steps`, and the stream on each component output."""

    def __init__(self) -> None:
        self.steps: RawSettings = {}
        self._names = NameAllocator()
        self._streams: dict[Port, Stream] = {}

    def get_input_stream(self, port: Port) -> Stream:
        """Return the stream that is connected to the input `port`."""
        if port.source is None:
            raise port.node.create_error(f"nothing is connected to '{port.name}'")
        return self._streams[port.source]

    def add_step(
        self, name: str, kind: str, settings: Any, source: Stream | None = None, **keys: Any
    ) -> str:
        """Add a step of type `kind` that reads `source`, and return its unique name.

        `name` is the preferred name, and `keys` are step keys such as `on_error`.
        """
        name = self._names.allocate(name.replace(".", "_"))
        if source and source.outlet != next(reversed(self.steps), None):
            self.steps[name] = {"input": source.outlet, kind: settings, **keys}
        else:
            self.steps[name] = {kind: settings, **keys}
        return name

    def chain_step(
        self, source: Stream, name: str, kind: str, settings: Any, **keys: Any
    ) -> Stream:
        """Add a step like `add_step`, and return the columns of `source` at its output."""
        return source.fork(self.add_step(name, kind, settings, source, **keys))

    def connect(self, port: Port, stream: Stream) -> None:
        """Register `stream` as the rows of the output `port`."""
        self._streams[port] = stream

    def connect_or_drop(self, port: Port | None, stream: Stream) -> None:
        """Connect `stream` to `port`, or discard its rows if `port` has no consumer.

        A flow requires a reader for such an output, whereas SSIS drops the rows.
        """
        if port and port.consumer:
            self.connect(port, stream)
        else:
            self.add_step(f"{stream.outlet.replace('.', ' ')} dropped", "count", {}, stream)

    def connect_empty(self, port: Port, source: Stream) -> None:
        """Connect an empty stream with the columns of `source` to the output `port`."""
        if port.consumer:
            self.connect(port, self.chain_step(source, port.name, "filter", "FALSE"))

    def connect_errors(
        self, component: Component, step: str, rows: Stream, codes: ErrorCodes | None = None
    ) -> None:
        """Connect the error rows of `step` to the error output of `component`.

        `rows` has the columns of an error row, without those that describe the error. `codes` are
        the values of ErrorCode.
        """
        step_settings = self.steps[step]
        port = component.error_output
        stream = rows.fork(f"{step}.errors")
        if port and port.consumer:
            step_settings["error_codes"] = (codes or ErrorCodes())._asdict()
            for column in port.columns:
                special_flags = column.node.get("specialFlags")
                if role := _ERROR_ROLES.get(special_flags):
                    step_settings["error_codes"][role] = stream.add(column)
            stream.names = NameAllocator(
                [*stream.names, *ERROR_COLUMNS, "error_code", "error_position"]
            )
        elif "redirect" not in (step_settings.get("on_error"), step_settings.get("on_truncation")):
            return
        self.connect_or_drop(port, stream)

    def require_outputs(self, component: Component) -> None:
        """Raise `UnsupportedError` if a consumed output of `component` has no stream."""
        for port in component.outputs:
            if port.consumer and port not in self._streams:
                raise UnsupportedError("unsupported output", f"'{port.name}'", port.node.location)

    def connect_placeholders(self, component: Component) -> None:
        """Give each unconnected output of `component` a stream with its declared columns.

        After a component is rejected, this lets the downstream components report their blockers.
        """
        for port in component.outputs:
            stream = Stream()
            if port.is_synchronous and component.inputs and component.input.source:
                stream = self.get_input_stream(component.input).fork("")
            for column in port.columns:
                stream.add(column)
            self._streams.setdefault(port, stream)


def shorten_mapping(mapping: dict[str, str]) -> list[str] | dict[str, str]:
    """Return `mapping` as a list if it maps each name to itself, and otherwise unchanged."""
    if all(name == mapped_name for name, mapped_name in mapping.items()):
        return list(mapping)
    return mapping
