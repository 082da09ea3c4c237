"""Readers for the Aggregate, Pivot and Unpivot components."""

from packtrain.expressions import Family, Kind
from packtrain_ssis.data_flow.column_types import format_type
from packtrain_ssis.data_flow.component_model import NO_LINEAGE, Component, Port, parse_lineage_id
from packtrain_ssis.data_flow.components.sort_merge import ignores_case
from packtrain_ssis.data_flow.dispositions import get_row_disposition
from packtrain_ssis.data_flow.expressions import format_reference
from packtrain_ssis.data_flow.flow_builder import FlowBuilder, NameAllocator, Stream
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

_MEASURES = (
    *("", "count({})", "count(*)", "count(distinct {})"),
    *("sum({})", "avg({})", "min({})", "max({})"),
)
"""The aggregate expression for each AggregationType. The empty one is Group By."""
_SIZING_PROPERTIES = (
    "AutoExtendFactor",
    "CountDistinctKeys",
    "CountDistinctScale",
    "Keys",
    "KeyScale",
    "IsBig",
)
# The values of PivotUsage.
_PASS_THROUGH = 0
_SET_KEY = 1
_PIVOT_KEY = 2
_VALUE = 3


def read_aggregate(component: Component, flow: FlowBuilder) -> None:
    """Add an `aggregate` step to `flow` for each consumed output of `component`."""
    component.ignore(*_SIZING_PROPERTIES)
    for port in component.regular_outputs:
        if port.consumer:
            name = component.name if port is component.output else f"{component.name} {port.name}"
            flow.connect(
                port, _add_aggregate_step(flow, flow.get_input_stream(component.input), port, name)
            )
        else:
            port.node.ignore_all()


def _add_aggregate_step(flow: FlowBuilder, input_stream: Stream, port: Port, step: str) -> Stream:
    """Add the step called `step` that computes the output `port`, and return its stream."""
    port.ignore(*_SIZING_PROPERTIES)
    measures = {
        column: column.get_choice("AggregationType", dict(enumerate(_MEASURES)))
        for column in port.columns
    }
    result = Stream(input_stream.outlet)
    group_by = []
    case_insensitive = []
    columns = {}
    types = {}
    # Grouping columns cannot be renamed, so their names are allocated first.
    for column, measure in sorted(measures.items(), key=lambda item: bool(item[1])):
        column.ignore(*_SIZING_PROPERTIES)
        lineage = parse_lineage_id(column.get_text("AggregationColumnId"))
        flags = column.get_integer("AggregationComparisonFlags")
        if measure == "count(*)":
            columns[result.add(column)] = measure
            continue
        name, source = input_stream.find(lineage, column)
        if (not measure or "distinct" in measure) and ignores_case(source, flags):
            case_insensitive.append(name)
        if not measure:
            group_by.append(result.bind(column, name))
            result.names = NameAllocator([*result.names, name])
            continue
        output_name = result.add(column)
        columns[output_name] = measure.format(format_reference(name))
        is_wide = column.type.kind in (Kind.I8, Kind.UI8, Kind.R8) or column.type.is_exact
        is_narrow_average = measure == "avg({})" and column.type.kind is not Kind.R8
        is_narrow_sum = measure == "sum({})" and not is_wide
        if is_narrow_average or is_narrow_sum:
            types[output_name] = {"type": format_type(column.type), "lenient": True}
    if not measures:
        raise port.node.create_error(f"'{port.name}' has no columns")
    settings = {
        "by": list(dict.fromkeys(group_by)),
        "ignore_case": case_insensitive,
        "columns": columns,
    }
    result = flow.chain_step(result, step, "aggregate", omit_defaults(settings))
    return flow.chain_step(result, f"{step} types", "convert", types) if types else result


def read_pivot(component: Component, flow: FlowBuilder) -> None:
    """Add a `pivot` step for `component` to `flow`."""
    input_stream = flow.get_input_stream(component.input)
    usages: dict[int, list[str]] = {usage: [] for usage in range(4)}
    for column in component.input.columns:
        column.get_choice("PivotUsage", usages).append(input_stream[column].name)
    if len(usages[_PIVOT_KEY]) != 1:
        raise component.node.create_error("a Pivot needs one pivot key")
    result = Stream(input_stream.outlet, [*usages[_SET_KEY], *usages[_PASS_THROUGH]])
    labels = {}
    values = {}
    for column in component.output.columns:
        source = input_stream.find(parse_lineage_id(column.get_text("SourceColumn")), column).name
        label = column.get_text("PivotKeyValue")
        if source in usages[_VALUE]:
            name = result.add(column)
            labels[name] = label
            values[name] = source
        elif source in result.names:
            result.bind(column, source)
        else:
            raise UnsupportedError("pivot key among the output of a Pivot", column.name)
    if not labels:
        raise component.node.create_error("no pivot key has a column")
    settings = {
        "consecutive": True,
        "keep": usages[_PASS_THROUGH],
        "names": usages[_PIVOT_KEY][0],
        "values": values if len({*values.values()}) > 1 else next(iter(values.values())),
        "columns": labels,
        "skip_unlisted": component.get_flag("PassThroughUnmatchedPivotKeys") or None,
    }
    settings = {"by": usages[_SET_KEY], **omit_defaults(settings)}
    result = flow.chain_step(
        result, component.name, "pivot", settings, **get_row_disposition(component.input)
    )
    flow.connect(component.output, result)
    flow.connect_errors(component, result.outlet, input_stream)


def read_unpivot(component: Component, flow: FlowBuilder) -> None:
    """Add an `unpivot` step for `component` to `flow`, and convert a key that is not text."""
    input_stream = flow.get_input_stream(component.input)
    outputs = {column.lineage: column for column in component.output.columns}
    keys = [column for column in outputs.values() if column.get_flag("PivotKey")]
    result = input_stream.fork(input_stream.outlet)
    cells_by_column: dict[str, dict[str, str]] = {}
    for column in component.input.columns:
        lineage = parse_lineage_id(column.get_text("DestinationColumn"))
        if lineage in NO_LINEAGE:
            column.ignore("PivotKeyValue")
            continue
        if lineage not in outputs:
            raise column.node.create_error(f"'{column.name}' has no destination column")
        label = column.get_text("PivotKeyValue")
        if not label:
            result.bind(outputs[lineage], input_stream[column].name)
            continue
        if lineage not in result.fields:
            result.add(outputs[lineage])
        cells = cells_by_column.setdefault(result.fields[lineage].name, {})
        if cells.setdefault(label, input_stream[column].name) != input_stream[column].name:
            raise column.node.create_error(f"two columns have the pivot key value '{label}'")
    if len(keys) != 1 or not cells_by_column:
        raise component.node.create_error("an Unpivot needs a pivot key, and columns to unpivot")
    settings: RawSettings = {"names": result.add(keys[0]), "values": cells_by_column}
    if len(cells_by_column) == 1:
        value_column, cells = next(iter(cells_by_column.items()))
        settings["values"] = value_column
        settings["columns"] = cells
    unpivoted_names = {name for cells in cells_by_column.values() for name in cells.values()}
    result.names = NameAllocator(name for name in result.names if name not in unpivoted_names)
    result = flow.chain_step(result, component.name, "unpivot", settings)
    if keys[0].type.family is not Family.TEXT:
        types = {settings["names"]: {"type": format_type(keys[0].type), "lenient": True}}
        result = flow.chain_step(result, f"{component.name} key", "convert", types)
    flow.connect(component.output, result)
