"""The reader for Script Components, each of which runs as a Python replacement function."""

from packtrain_ssis.data_flow.column_types import format_type
from packtrain_ssis.data_flow.component_model import Component, Port
from packtrain_ssis.data_flow.expressions import format_reference
from packtrain_ssis.data_flow.flow_builder import Field, FlowBuilder, NameAllocator, Stream
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.context import DATABASE_KINDS
from packtrain_ssis.translation.output_values import RawSettings, format_operand


def read_script_component(component: Component, flow: FlowBuilder) -> None:
    """Add a `python` step for `component` to `flow`, or a `read` step if it has no input."""
    ports = component.regular_outputs
    is_synchronous = {port.is_synchronous for port in ports}
    if len(is_synchronous) > 1 or len(component.inputs) > 1:
        raise UnsupportedError("script with both synchronous and asynchronous outputs")
    input_stream = flow.get_input_stream(component.input) if component.inputs else None
    adds_columns = is_synchronous == {True}
    result = Stream()
    input_fields = []
    fields = []
    if input_stream:
        input_fields = [input_stream[column] for column in component.input.columns]
    if input_stream and adds_columns:
        result = input_stream.fork(input_stream.outlet)
        fields = [input_stream[column] for column in component.input.columns if column.is_changed]
    fields += [Field(result.add(column), column) for port in ports for column in port.columns]
    types = {name: format_type(column.type) for name, column in fields}
    # A synchronous output outside any exclusion group gets every row.
    routed_ports = [
        port for port in ports if port.node.get_integer("exclusionGroup") or not adds_columns
    ]
    if len(routed_ports) == 1 and not adds_columns:
        routed_ports = []
    if routed_ports:
        types[result.reserve_name("output")] = "string"
    notes = _describe_script(component, input_fields, types, routed_ports)
    function = component.context.get_script_replacement(notes, is_component=True)
    component.node.ignore_all()  # The remainder is source code and designer metadata.
    if input_stream is None:
        step = flow.add_step(component.name, "read", {"function": function, "columns": types})
    else:
        settings: RawSettings = {"function": function}
        if types:
            settings |= {"adds": types} if adds_columns else {"returns": types, "whole": True}
        step = flow.add_step(component.name, "python", settings, input_stream)
    result = result.fork(step)
    for port in ports:
        flow.connect(port, result)
    if routed_ports:
        _add_output_split(component, flow, result, routed_ports, list(types)[-1])


def _add_output_split(
    component: Component, flow: FlowBuilder, stream: Stream, ports: list[Port], column: str
) -> None:
    """Add a `split` step that routes each row to the one of `ports` that `column` names."""
    allocator = NameAllocator()
    names = {port: allocator.allocate(port.name) for port in ports}
    cases = {
        name: f"{format_reference(column)} == {format_operand(port.name)}"
        for port, name in names.items()
    }
    step = flow.add_step(f"{component.name} outputs", "split", cases, stream, on_error="ignore")
    for port, name in names.items():
        flow.connect_or_drop(port, stream.fork(f"{step}.{name}"))


def _describe_script(
    component: Component, input_fields: list[Field], types: dict[str, str], routed_ports: list[Port]
) -> str:
    """Return the comment for the stub of `component`, and record its variables and connections."""
    context = component.context
    lines = []
    is_blocking = not all(port.is_synchronous for port in component.regular_outputs)
    if component.inputs:
        rows = "all the rows at once" if is_blocking else "each batch of rows"
        column_list = ", ".join(field.name for field in input_fields) or "no column"
        lines.append(f"It gets {rows}, and uses: {column_list}.")
    if types:
        column_list = ", ".join(f"{name} {kind}" for name, kind in types.items())
        amount = "any number of rows" if is_blocking else "a value for each row"
        lines.append(f"It returns {amount} in: {column_list}.")
    if routed_ports:
        outputs = ", ".join(repr(port.name) for port in routed_ports)
        lines.append(f"The last of those says where the row goes: {outputs}, or else nowhere.")
    for verb, key in (("reads", "ReadOnlyVariables"), ("may set", "ReadWriteVariables")):
        if names := [name.strip() for name in component.get_text(key).split(",") if name.strip()]:
            lines.append(f"It {verb}: {', '.join(map(context.resolve_variable, names))}.")
            for name in names:
                context.reference_variable(name, component.node)
    managers = (
        context.managers.get(key.removesuffix(":external")) for key in component.connections
    )
    if names := [
        context.get_database_connection(manager.name)
        for manager in managers
        if manager and manager.kind in DATABASE_KINDS
    ]:
        lines.append(f"It uses the connections: {', '.join(names)}.")
    return "\n".join(lines)
