"""Orders the components of a Data Flow task, and selects the reader for each one."""

from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter

from packtrain_ssis.data_flow.component_model import Component, get_component_kind
from packtrain_ssis.data_flow.components import (
    aggregate_pivot,
    column_transforms,
    databases,
    dimensions,
    excel,
    flat_files,
    lookups,
    scripts,
    sort_merge,
    split_union,
)
from packtrain_ssis.data_flow.flow_builder import FlowBuilder
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings

type _Reader = Callable[[Component, FlowBuilder], None]

_SIDE_EFFECT_FREE_READERS: dict[str, _Reader] = {
    "adonetsource": databases.read_ado_source,
    "aggregate": aggregate_pivot.read_aggregate,
    "charactermap": column_transforms.read_character_map,
    "conditionalsplit": split_union.read_conditional_split,
    "copymap": column_transforms.read_copy_column,
    "dataconvert": column_transforms.read_data_conversion,
    "derivedcolumn": column_transforms.read_derived_column,
    "excelsource": excel.read_source,
    "flatfilesource": flat_files.read_source,
    "lineage": column_transforms.read_audit,
    "lookup": lookups.read_lookup,
    "merge": sort_merge.read_merge,
    "mergejoin": sort_merge.read_merge_join,
    "multicast": split_union.read_multicast,
    "oledbsource": databases.read_oledb_source,
    "pivot": aggregate_pivot.read_pivot,
    "scd": dimensions.read_slowly_changing_dimension,
    "sort": sort_merge.read_sort,
    "ssisodbcsrc": databases.read_odbc_source,
    "unionall": split_union.read_union_all,
    "unpivot": aggregate_pivot.read_unpivot,
}
_READERS: dict[str, _Reader] = _SIDE_EFFECT_FREE_READERS | {
    "adonetdestination": databases.read_ado_destination,
    "cache": lookups.read_cache_transform,
    "exceldestination": excel.read_destination,
    "flatfiledestination": flat_files.read_destination,
    "oledbcommand": databases.read_oledb_command,
    "oledbdestination": databases.read_oledb_destination,
    "recordsetdestination": split_union.read_recordset_destination,
    "rowcount": split_union.read_row_count,
    "scriptcomponenthost": scripts.read_script_component,
    "sqlserverdestination": databases.read_sql_server_destination,
    "ssisodbcdst": databases.read_odbc_destination,
}
_TUNING_PROPERTIES = (
    *("AutoAdjustBufferSize", "BLOBTempStoragePath", "BufferTempStoragePath"),
    *("DefaultBufferMaxRows", "DefaultBufferSize", "EngineThreads", "RunInOptimizedMode"),
)


def read_pipeline(task: Node, context: TranslationContext) -> RawSettings:
    """Return the `flow` steps for the Data Flow `task`, by name. There may be none."""
    pipeline = task.find_child("ObjectData", "pipeline")
    if pipeline is None:
        return {}
    tuning = {name.casefold() for name in _TUNING_PROPERTIES}
    for node in task.nodes:
        if node.attributes.get("Name", "").casefold() in tuning:
            node.ignore_all()
    pipeline.ignore("id", "refId", "name", "description", "version")
    pipeline.ignore(*(name for name in pipeline.attributes if name.casefold() in tuning))
    nodes = pipeline.get_children("components", "component")
    components = [Component(node, task, context) for node in nodes]
    flow = FlowBuilder()
    for component in _remove_unused(_sort_components(pipeline, components)):
        with component.context.collect_blockers(component.node):
            _read_component(component, flow)
    _autocommit_multiple_connections(flow.steps, context, task)
    return flow.steps


def _read_component(component: Component, flow: FlowBuilder) -> None:
    try:
        kind = get_component_kind(component)
        reader = _READERS.get(kind.casefold())
        if reader is None:
            raise UnsupportedError(f"unsupported component {kind}", "", component.node.location)
        component.ignore("ValidateExternalMetadata", "Description")
        reader(component, flow)
        flow.require_outputs(component)
    except UnsupportedError:
        component.ignore_all()
        raise
    finally:
        flow.connect_placeholders(component)


def _sort_components(pipeline: Node, components: list[Component]) -> list[Component]:
    """Link the ports of `components` by the paths in `pipeline`, and sort them topologically.

    The order is depth-first, so that a component directly follows one of its inputs if it can.
    """
    outputs_by_id = {
        key: (component, port)
        for component in components
        for port in component.outputs
        for key in port.ids
    }
    inputs_by_id = {
        key: (component, port)
        for component in components
        for port in component.inputs
        for key in port.ids
    }
    sorter = TopologicalSorter[Component](dict.fromkeys(components, ()))
    for path in pipeline.get_children("paths", "path"):
        path.ignore("id", "refId", "name", "description")
        if (
            path.require("startId") not in outputs_by_id
            or path.require("endId") not in inputs_by_id
        ):
            raise path.create_error(f"the path '{path.get('name')}' does not join two components")
        producer, output_port = outputs_by_id[path.get("startId")]
        consumer, input_port = inputs_by_id[path.get("endId")]
        if output_port.consumer or input_port.source:
            raise path.create_error(
                f"the path '{path.get('name')}' shares an input or output with another path"
            )
        output_port.consumer = consumer
        input_port.source = output_port
        sorter.add(consumer, producer)
    try:
        sorter.prepare()
    except CycleError as error:
        raise pipeline.create_error(
            f"the paths form a cycle through '{error.args[1][0].name}'"
        ) from None
    ordered = []
    ready = list(reversed(sorter.get_ready()))
    while ready:
        component = ready.pop()
        ordered.append(component)
        sorter.done(component)
        unblocked = sorter.get_ready()
        consumers = dict.fromkeys(port.consumer for port in reversed(component.outputs))
        ready += [consumer for consumer in consumers if consumer and consumer in unblocked]
    return ordered


def _remove_unused(components: list[Component]) -> Iterator[Component]:
    """Yield the sorted `components` that receive rows and lead to a side effect.

    The others are disconnected and reported as warnings.
    """
    unused_reasons: dict[Component, str] = {}
    for component in components:
        if component.inputs and not any(port.source for port in component.inputs):
            unused_reasons[component] = "no rows reach it"
            for consumer in filter(None, (port.consumer for port in component.outputs)):
                for port in consumer.inputs:
                    if port.source in component.outputs:
                        port.source = None
    for component in reversed(components):
        for port in component.outputs:
            if port.consumer in unused_reasons:
                port.consumer = None
        has_consumer = any(port.consumer for port in component.outputs)
        if (
            not has_consumer
            and get_component_kind(component).casefold() in _SIDE_EFFECT_FREE_READERS
        ):
            unused_reasons.setdefault(component, "its rows lead nowhere")
    for component in components:
        if component in unused_reasons:
            component.ignore_all()
            component.context.warn(
                f"this is left out, since {unused_reasons[component]}", component.node
            )
        else:
            yield component


def _autocommit_multiple_connections(
    steps: RawSettings, context: TranslationContext, task: Node
) -> None:
    """Enable `autocommit` if `steps` write to more than one connection.

    A transaction cannot span two databases, so such a flow commits incrementally, as SSIS does.
    """
    step_settings = (step.get("write") or step.get("sql") or {} for step in steps.values())
    writers = [settings for settings in step_settings if "connection" in settings]
    if len({settings["connection"] for settings in writers}) > 1:
        context.warn(
            "this writes to two connections, so a failure leaves what it has written", task
        )
        for settings in writers:
            settings["autocommit"] = True
