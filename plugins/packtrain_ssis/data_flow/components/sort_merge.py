"""Readers for Sort, Merge and Merge Join."""

from collections.abc import Iterable
from typing import NamedTuple

from packtrain.expressions import Family
from packtrain_ssis.data_flow import locales
from packtrain_ssis.data_flow.component_model import Column, Component, Port, parse_lineage_id
from packtrain_ssis.data_flow.components.split_union import align_inputs
from packtrain_ssis.data_flow.flow_builder import Field, FlowBuilder, Stream, shorten_mapping
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

_JOIN_TYPES = {0: "full", 1: "left", 2: "inner"}


class _SortKey(NamedTuple):
    position: int
    """The 1-based rank among the keys, negative if descending. 0 if the field is not a key."""
    field: Field
    comparison_flags: int


def ignores_case(column: Column, flags: int) -> bool:
    """Return whether the comparison `flags` make `column` case-insensitive. Reject other flags."""
    if column.type.family is not Family.TEXT:
        return False
    if flags not in (0, 1):
        detail = f"{flags}; of the ways to compare text, only 'Ignore case' is supported"
        raise UnsupportedError("unsupported comparison flags", detail, column.node.location)
    return bool(flags)


def _get_sort_settings(component: Component, keys: list[_SortKey]) -> RawSettings:
    """Return the `by`, `collation` and `ignore_case` settings for `keys`."""
    keys = sorted((key for key in keys if key.position), key=lambda key: abs(key.position))
    if not keys:
        raise component.node.create_error("no column is a sort key")
    has_text = any(_is_text(key.field) for key in keys)
    return {
        "by": [f"{key.field.name} desc" if key.position < 0 else key.field.name for key in keys],
        "collation": locales.get_language(component.locale) if has_text else None,
        "ignore_case": [
            key.field.name for key in keys if ignores_case(key.field.column, key.comparison_flags)
        ],
    }


def read_sort(component: Component, flow: FlowBuilder) -> None:
    """Add a `sort` step for `component` to `flow`."""
    component.ignore("MaximumThreads")
    input_stream = flow.get_input_stream(component.input)
    keys = [
        _SortKey(
            column.get_integer("NewSortKeyPosition"),
            input_stream[column],
            column.get_integer("NewComparisonFlags"),
        )
        for column in component.input.columns
    ]
    settings = _get_sort_settings(component, keys) | {
        "unique": component.get_flag("EliminateDuplicates") or None
    }
    result = flow.chain_step(input_stream, component.name, "sort", omit_defaults(settings))
    for column in component.output.columns:
        result.bind(
            column,
            input_stream.find(parse_lineage_id(column.get_text("SortColumnId")), column).name,
        )
    flow.connect(component.output, result)


def read_merge(component: Component, flow: FlowBuilder) -> None:
    """Add a `merge` step for `component` to `flow`."""
    stream, inputs = align_inputs(component, flow)
    keys = _get_declared_sort_keys(stream.fields.values())
    settings = omit_defaults({"inputs": inputs, **_get_sort_settings(component, keys)})
    step = flow.add_step(component.name, "merge", settings)
    flow.connect(component.output, stream.fork(step))


def _get_declared_sort_keys(fields: Iterable[Field]) -> list[_SortKey]:
    return [
        _SortKey(_get_sort_position(field), field, _get_comparison_flags(field)) for field in fields
    ]


def _get_sort_position(field: Field) -> int:
    return field.column.node.get_integer("sortKeyPosition")


def _get_comparison_flags(field: Field) -> int:
    return field.column.node.get_integer("comparisonFlags")


def read_merge_join(component: Component, flow: FlowBuilder) -> None:
    """Add a `join` step for the Merge Join `component` to `flow`."""
    component.ignore("MaxBuffersPerInput")
    if len(component.inputs) != 2:
        raise component.node.create_error("a Merge Join needs two inputs")
    left, right = map(flow.get_input_stream, component.inputs)
    key_count = component.get_integer("NumKeyColumns", 1)
    left_keys = _get_join_keys(component.inputs[0], left, key_count)
    right_keys = _get_join_keys(component.inputs[1], right, key_count)
    case_modes = {
        ignores_case(key.column, _get_comparison_flags(key)) for key in left_keys if _is_text(key)
    }
    if len(case_modes) > 1:
        raise UnsupportedError("unsupported comparison flags", "the keys differ in 'Ignore case'")
    input_columns = {
        key: (port is component.input, column)
        for port in reversed(component.inputs)
        for column in port.columns
        for key in (*column.ids, column.lineage)
    }
    result = left.fork(left.outlet)
    right_columns = {}
    for column in component.output.columns:
        key = parse_lineage_id(column.get_text("InputColumnID"))
        if key not in input_columns:
            raise column.node.create_error(f"'{column.name}' comes from neither input")
        is_left, source = input_columns[key]
        if is_left:
            result.bind(column, left[source].name)
        else:
            right_columns[result.add(column)] = right[source].name
    kind = component.get_choice("JoinType", _JOIN_TYPES, 2)
    settings = {
        "with": right.outlet,
        "keys": shorten_mapping(
            {
                left_key.name: right_key.name
                for left_key, right_key in zip(left_keys, right_keys, strict=True)
            }
        ),
        "type": kind,
        "merge_keys": kind != "full",
        "order": omit_defaults(_get_sort_settings(component, _get_declared_sort_keys(left_keys)))
        if kind == "full"
        else None,
        "ignore_case": True in case_modes or None,
        "match_nulls": component.get_flag("TreatNullsAsEqual", True) or None,
    }
    settings = omit_defaults(settings, type="inner", merge_keys=True) | {
        "columns": shorten_mapping(right_columns)
    }
    flow.connect(component.output, flow.chain_step(result, component.name, "join", settings))


def _is_text(field: Field) -> bool:
    return field.column.type.family is Family.TEXT


def _get_join_keys(port: Port, stream: Stream, key_count: int) -> list[Field]:
    """Return the first `key_count` sort keys of the input `port`, as fields of `stream`."""
    fields = {
        abs(_get_sort_position(field)): field for field in map(stream.__getitem__, port.columns)
    }
    if key_count < 1 or any(position not in fields for position in range(1, key_count + 1)):
        raise port.node.create_error(
            f"'{port.name}' is not marked as sorted by {key_count} columns"
        )
    return [fields[position] for position in range(1, key_count + 1)]
