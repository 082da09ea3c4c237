"""The logic that all source components and all destination components share."""

from collections.abc import Iterable, Mapping

from packtrain.expressions import Family
from packtrain_ssis.data_flow.column_types import format_type, has_special_text_format
from packtrain_ssis.data_flow.component_model import Column, Component
from packtrain_ssis.data_flow.dispositions import Dispositions, shorten_columns
from packtrain_ssis.data_flow.flow_builder import ErrorCodes, Field, FlowBuilder, Stream
from packtrain_ssis.translation.output_values import RawSettings

_DATABASE_CODES = ErrorCodes(-1071607698, -1071607697)


_SOURCE_ACCESS_MODES = {
    0: "OpenRowset",
    1: "OpenRowsetVariable",
    2: "SqlCommand",
    3: "SqlCommandVariable",
}
_DESTINATION_ACCESS_MODES = _SOURCE_ACCESS_MODES | {3: "OpenRowset", 4: "OpenRowsetVariable"}


class SourceBuilder:
    """Collects the columns of the source `component`, and builds its `read` step."""

    def __init__(self, component: Component) -> None:
        self.stream = Stream()
        self.dispositions = Dispositions()
        self.columns: dict[str, RawSettings] = {}
        self._component = component

    def add(self, column: Column, **settings: object) -> str:
        """Add the output `column` with extra `settings`, and return its name in the flow."""
        name = self.stream.add(column)
        self.columns[name] = {"type": format_type(column.type), **settings}
        # The ODBC source has one disposition on its output, for all columns.
        has_disposition = "errorRowDisposition" in column.node.attributes
        element = column if has_disposition else self._component.output
        self.dispositions.add_conversion(name, element, column.type)
        return name

    def add_unused(self, name: str, **settings: object) -> None:
        """Add the column `name`, which SSIS does not output, as a string that cannot fail."""
        self.columns[self.stream.reserve_name(name)] = {"type": "string", **settings}

    def add_by_name(self, column: Column, header: str) -> str:
        """Add the output `column`, read from the source column `header`. Return its flow name."""
        name = self.add(column)
        if header != name:
            self.columns[name]["header"] = header
        return name

    def add_read_step(self, flow: FlowBuilder, settings: RawSettings) -> str:
        """Add the `read` step with `settings` to `flow`, and return its name."""
        if not self.columns:
            raise self._component.node.create_error("the source has no columns")
        keys = self.dispositions.apply(self.columns, can_ignore=False)
        settings = {**settings, "lenient": True, "columns": shorten_columns(self.columns, "type")}
        self.stream.outlet = flow.add_step(self._component.name, "read", settings, **keys)
        flow.connect(self._component.output, self.stream)
        return self.stream.outlet

    def connect_errors(self, flow: FlowBuilder, step: str) -> None:
        """Connect the error output of `step`, whose columns match the regular ones by name."""
        names = {field.column.name: field.name for field in self.stream.fields.values()}
        rows = Stream(names=self.stream.names)
        error_output = self._component.error_output
        error_columns = error_output.columns if error_output else []
        for column in error_columns:
            if column.name in names and column.node.get("specialFlags") in ("", "0"):
                rows.bind(column, names[column.name])
        flow.connect_errors(self._component, step, rows, _DATABASE_CODES)


def get_destination_fields(component: Component, flow: FlowBuilder) -> dict[str, Field]:
    """Return the field for each mapped column of the destination `component`, in its order."""
    stream = flow.get_input_stream(component.input)
    port = component.input
    fields = {external.name: stream[column] for external, column in port.get_column_mappings()}
    if not fields:
        raise component.node.create_error("no column is mapped")
    return {
        external.name: fields[external.name]
        for external in port.externals
        if external.name in fields
    }


def add_write_step(
    component: Component, flow: FlowBuilder, settings: RawSettings, codes: ErrorCodes | None = None
) -> None:
    """Add the `write` step for `component` with `settings`, and connect its error output.

    `codes` are the values of ErrorCode.
    """
    stream = flow.get_input_stream(component.input)
    on_error = component.input.on_error
    keys = {} if on_error == "fail" else {"on_error": "redirect"}
    step = flow.add_step(component.name, "write", settings, stream, **keys)
    if on_error == "ignore":  # Ignored rows are dropped, and do not reach the error output.
        flow.connect_or_drop(None, stream.fork(f"{step}.errors"))
        if not (component.error_output and component.error_output.consumer):
            return
        step = flow.add_step(component.error_output.name, "filter", "FALSE", stream)
    flow.connect_errors(component, step, stream, codes)


def get_text_format_types(fields: Iterable[Field]) -> RawSettings:
    """Return the SSIS types that a step needs in order to format `fields` as text."""
    return {
        name: format_type(column.type)
        for name, column in fields
        if has_special_text_format(column.type)
    }


def select_text_fields(component: Component, fields: dict[str, Field]) -> list[Field]:
    """Return those of `fields` that `component` writes to a text column."""
    externals = (external for external, _ in component.input.get_column_mappings())
    return [fields[external.name] for external in externals if external.type.family is Family.TEXT]


def read_access_mode(
    component: Component,
    modes: Mapping[int, str] = _SOURCE_ACCESS_MODES,
    default: int = 0,
    *,
    is_destination: bool = False,
) -> RawSettings:
    """Return `{"table": ...}` or `{"query": ...}`, as the AccessMode of `component` selects.

    `modes` maps an AccessMode to the property that it selects, and `default` applies if none is
    saved. `is_destination` selects the modes of an OLE DB or Excel destination instead.
    """
    if is_destination:
        modes = _DESTINATION_ACCESS_MODES
    name = component.get_choice("AccessMode", modes, default)
    component.ignore(*{*modes.values(), *_SOURCE_ACCESS_MODES.values()} - {name})
    key = "query" if name.startswith("Sql") else "table"
    if name.endswith("Variable"):
        return {key: component.context.reference_variable(component.get_text(name), component.node)}
    setting = component.get_setting(name)
    if not setting:
        raise component.node.create_error(f"{name} is empty")
    return {key: setting}
