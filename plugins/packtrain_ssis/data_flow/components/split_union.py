"""Readers for Conditional Split, Multicast, Row Count, Recordset Destination and Union All."""

from packtrain_ssis.data_flow.column_types import format_type
from packtrain_ssis.data_flow.component_model import NO_LINEAGE, Component, parse_lineage_id
from packtrain_ssis.data_flow.dispositions import Dispositions, shorten_columns
from packtrain_ssis.data_flow.expressions import translate_row_expression
from packtrain_ssis.data_flow.flow_builder import (
    FlowBuilder,
    NameAllocator,
    Stream,
    shorten_mapping,
)
from packtrain_ssis.translation.output_values import RawSettings


def read_conditional_split(component: Component, flow: FlowBuilder) -> None:
    """Add a `split` step for `component` to `flow`, with a case for each conditional output."""
    stream = flow.get_input_stream(component.input)
    default_ports = [port for port in component.regular_outputs if port.get_flag("IsDefaultOut")]
    case_ports = [port for port in component.regular_outputs if port not in default_ports]
    cases: dict[str, RawSettings] = {}
    dispositions = Dispositions()
    allocator = NameAllocator()
    names = {}
    for port in sorted(case_ports, key=lambda port: port.get_integer("EvaluationOrder")):
        name = allocator.allocate(port.name)
        names[port] = name
        cases[name] = {"when": translate_row_expression(port, stream, component.context)}
        dispositions.add_expression(name, port)
    keys = dispositions.apply(cases)
    if cases:
        default_stream = flow.chain_step(
            stream, component.name, "split", shorten_columns(cases, "when"), **keys
        )
    else:
        default_stream = flow.chain_step(stream, component.name, "filter", "TRUE")
    for port in default_ports:
        flow.connect(port, default_stream)
    for port, name in names.items():
        flow.connect_or_drop(port, stream.fork(f"{default_stream.outlet}.{name}"))
    flow.connect_errors(component, default_stream.outlet, stream)


def read_multicast(component: Component, flow: FlowBuilder) -> None:
    """Connect the input of `component` to each output. A flow needs no step to share rows."""
    for port in component.regular_outputs:
        flow.connect(port, flow.get_input_stream(component.input))


def read_row_count(component: Component, flow: FlowBuilder) -> None:
    """Add a `count` step for `component` to `flow`."""
    name = _read_variable_name(component)
    settings = name if component.context.is_assignable(name, component.node) else {}
    counted = flow.chain_step(
        flow.get_input_stream(component.input), component.name, "count", settings
    )
    for port in component.regular_outputs:
        flow.connect(port, counted)


def read_recordset_destination(component: Component, flow: FlowBuilder) -> None:
    """Add a step to `flow` that writes the rows of `component` to an object variable."""
    stream = flow.get_input_stream(component.input)
    columns: dict[str, str] = {}
    for input_column in component.input.columns:
        field = stream[input_column]
        name = field.column.name
        if name in columns:
            name = NameAllocator(columns).allocate(name)
        columns[name] = field.name
    if not columns:
        raise component.node.create_error("the destination has no input columns")
    settings = {"variable": _read_variable_name(component), "columns": shorten_mapping(columns)}
    flow.add_step(component.name, "write", settings, stream)


def _read_variable_name(component: Component) -> str:
    name = component.get_text("VariableName").strip()
    if not name:
        raise component.node.create_error("the variable name is empty")
    return component.context.resolve_variable(name)


def read_union_all(component: Component, flow: FlowBuilder) -> None:
    """Add a `union` step for `component` to `flow`."""
    stream, inputs = align_inputs(component, flow)
    step = flow.add_step(component.name, "union", inputs)
    flow.connect(component.output, stream.fork(step))


def align_inputs(component: Component, flow: FlowBuilder) -> tuple[Stream, list[str]]:
    """Add steps to `flow` that give each input of `component` the column names of its output.

    `component` is a Union All or a Merge. Return its output stream and the outlet of each input.
    """
    output = Stream()
    for column in component.output.columns:
        output.add(column)
    input_mappings: list[tuple[Stream, dict[str, str]]] = []
    for port in component.inputs:
        if port.source is None:
            port.node.ignore_all()
            continue
        stream = flow.get_input_stream(port)
        mapping = {}
        for column in port.columns:
            lineage = parse_lineage_id(column.get_text("OutputColumnLineageID"))
            if lineage not in NO_LINEAGE:
                mapping[output.find(lineage, column).name] = stream[column].name
        input_mappings.append((stream, mapping))
    unmapped_fields = [
        field
        for field in output.fields.values()
        if all(field.name not in mapping for _, mapping in input_mappings)
    ]
    outlets = []
    for number, (stream, mapping) in enumerate(input_mappings, 1):
        name = f"{component.name} input {number}"
        null_fields = []
        if not mapping:
            null_fields = list(output.fields.values())
        elif number == 1:  # One input is enough to introduce a column that none of them maps.
            null_fields = unmapped_fields
        if null_fields:
            stream = stream.fork(stream.outlet)
            derived = {}
            for field in null_fields:
                mapping[field.name] = stream.reserve_name(field.name)
                type_name = format_type(field.column.type)
                derived[mapping[field.name]] = {"expr": "NULL(DT_WSTR,1)", "type": type_name}
            stream = flow.chain_step(stream, f"{name} nulls", "derive", derived)
        selected = shorten_mapping(mapping)
        if not isinstance(selected, list) or set(selected) != set(stream.names):
            stream = flow.chain_step(stream, name, "select", selected)
        outlets.append(stream.outlet)
    return output, outlets
