"""Readers for Lookup, and for the Cache Transform that fills its cache."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from packtrain.expressions import DataType, Family
from packtrain_ssis.data_flow.column_types import MANAGER_FACETS, format_type, read_type
from packtrain_ssis.data_flow.component_model import Component, parse_lineage_id
from packtrain_ssis.data_flow.components import excel
from packtrain_ssis.data_flow.flow_builder import (
    ErrorCodes,
    Field,
    FlowBuilder,
    Stream,
    shorten_mapping,
)
from packtrain_ssis.data_flow.table_metadata import (
    IDENTIFIER_PATTERN,
    find_table_name,
    record_table,
)
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import parse
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

SQL_SERVER_COLLATION = {"ignore_case": True, "ignore_trailing_spaces": True}
"""The key comparison of SQL Server's default collation."""

_NO_MATCH_CODES = ErrorCodes(-1071607778, -1071607778)
_TUNING_PROPERTIES = (
    "MaxMemoryUsage",
    "MaxMemoryUsage64",
    "NoMatchCachePercentage",
    "DefaultCodePage",
)
_EQUALITY = rf"\[?refTable\]?\.{IDENTIFIER_PATTERN}=\?"
_GENERATED_STATEMENT = re.compile(r"(?is)select\*from\((.*)\)(?:as)?\[?refTable\]?where(.*)")


def read_lookup(component: Component, flow: FlowBuilder) -> None:
    """Add a `lookup` step for `component` to `flow`, and a `convert` step for narrowed columns."""
    component.ignore(*_TUNING_PROPERTIES)
    input_stream = flow.get_input_stream(component.input)
    result = input_stream.fork(input_stream.outlet)
    keys = {}
    copied_columns = {}
    for column in component.input.columns:
        if reference_column := column.get_text("JoinToReferenceColumn"):
            keys[input_stream[column].name] = reference_column
        if source := column.get_text("CopyFromReferenceColumn"):
            copied_columns[input_stream[column]] = source, column
    for column in component.output.columns:
        field = Field(result.add(column), column)
        copied_columns[field] = column.get_text("CopyFromReferenceColumn"), column
    if not keys:
        raise component.node.create_error("no column is joined to the reference")
    columns = {field.name: source for field, (source, _) in copied_columns.items()}
    reference_types = _read_reference_types(component)
    types = {name: reference_types[name] for name in keys.values() if name in reference_types}
    types |= {source: field.column.type for field, (source, _) in copied_columns.items()}
    settings = _read_reference(
        component, flow, input_stream, reference_types, [*keys.values(), *columns.values()]
    )
    if "for_each" not in settings:
        settings["keys"] = shorten_mapping(keys)
    redirects_misses = component.get_choice("NoMatchBehavior", {0: False, 1: True})
    on_error = component.output.on_error
    on_miss = None
    if redirects_misses:
        on_miss = "redirect"
    elif on_error == "ignore":
        on_miss = "ignore"
    settings |= {
        "columns": shorten_mapping(columns),
        "types": None if "with" in settings else format_non_text_types(types),
        "on_miss": on_miss,
    }
    step_keys = {"on_error": "redirect"} if on_error == "redirect" and not redirects_misses else {}
    result = flow.chain_step(result, component.name, "lookup", omit_defaults(settings), **step_keys)
    step = result.outlet
    narrowed = {
        name: {"type": format_type(target.type), "on_truncation": column.on_truncation}
        for (name, target), (source, column) in copied_columns.items()
        if source in reference_types
        and 0 < (target.type.length or 0) < (reference_types[source].length or 0)
    }
    if any(conversion["on_truncation"] == "redirect" for conversion in narrowed.values()):
        raise UnsupportedError("redirected truncation in a Lookup", "widen the column")
    if narrowed:
        result = flow.chain_step(result, f"{component.name} lengths", "convert", narrowed)
    flow.connect(component.output, result)
    misses = next(iter(component.regular_outputs[1:]), None)
    if redirects_misses:
        flow.connect_or_drop(misses, input_stream.fork(f"{step}.misses"))
    elif misses:
        flow.connect_empty(misses, input_stream)
    flow.connect_errors(component, step, input_stream, _NO_MATCH_CODES)


def format_non_text_types(types: Mapping[str, DataType]) -> RawSettings:
    """Return the formatted `types` that are neither text nor bytes.

    A step must convert these, since another database may store them as text, or a Boolean as a
    number.
    """
    return {
        name: format_type(data_type)
        for name, data_type in types.items()
        if data_type.family not in (Family.TEXT, Family.BYTES)
    }


def _read_reference_types(component: Component) -> dict[str, DataType]:
    xml = component.get_text("ReferenceMetadataXml").strip()
    if not xml:
        return {}
    root = parse(xml.encode(), component.node.location.file or "")
    types = {}
    for node in root.get_children("referenceColumns", "referenceColumn"):
        with suppress(UnsupportedError):  # A column that is used has its type elsewhere too.
            types[node.get("name")] = read_type(node)
    return types


def _read_reference(
    component: Component,
    flow: FlowBuilder,
    input_stream: Stream,
    reference_types: dict[str, DataType],
    used_names: list[str],
) -> RawSettings:
    """Return the `lookup` settings for the source of the reference rows and the key comparison.

    For a cache or a workbook, add a step to `flow` that reads the columns `used_names`.
    """
    is_full_cache = component.get_choice("CacheType", {0: True, 1: False, 2: False})
    uses_cache_manager = component.get_choice("ConnectionType", {0: False, 1: True})
    comparison: RawSettings = {**SQL_SERVER_COLLATION, "on_duplicate": "ignore"}
    rejects_duplicates = component.get_flag("TreatDuplicateKeysAsError")
    if is_full_cache:
        comparison = {"match_nulls": True, "on_duplicate": "fail" if rejects_duplicates else None}
    if is_full_cache or uses_cache_manager:
        component.ignore("SqlCommandParam", "ParameterMap")
    if uses_cache_manager:
        component.ignore("SqlCommand")
        cache = _Cache(component)
        return {
            "with": _add_reference_step(component, flow, cache.storage, cache.types, used_names),
            **comparison,
        }
    query = component.get_setting("SqlCommand")
    if not query:
        raise component.node.create_error("SqlCommand is empty")
    if excel.uses_workbook(component):
        component.ignore("SqlCommandParam", "ParameterMap")
        sheet_range = excel.SheetRange({"query": query})
        if sheet_range.where or sheet_range.headers:
            raise UnsupportedError(
                "unsupported query on a workbook", "a Lookup reads a whole sheet"
            )
        workbook_settings = excel.read_workbook_settings(component.connection, component.context)
        source = workbook_settings | sheet_range.settings | {"lenient": True}
        return {
            "with": _add_reference_step(component, flow, source, reference_types, used_names),
            **comparison,
        }
    record_table(component.context, find_table_name(query), reference_types)
    settings: RawSettings = {
        "connection": component.context.get_database_connection(component.connection)
    }
    if not is_full_cache:
        statement = component.get_setting("SqlCommandParam")
        parameter_map = component.get_text("ParameterMap")
        # An earlier step may insert the rows that this one looks up.
        follows_writes = any("sql" in step or "python" in step for step in flow.steps.values())
        needs_per_row_query = follows_writes or not _is_generated_statement(
            statement, component.get_text("SqlCommand")
        )
        if statement and needs_per_row_query:
            lineages = map(parse_lineage_id, re.findall(r"#\{.*?\]\}|#?[0-9]+", parameter_map))
            columns = [input_stream.find(lineage, component.input).name for lineage in lineages]
            if not columns:
                raise component.node.create_error("SqlCommandParam has no ParameterMap")
            return settings | {"query": statement, "for_each": columns}
    return settings | {"query": query, **comparison}


def _is_generated_statement(statement: object, query: str) -> bool:
    """Return whether the per-row `statement` is the one that the designer generates for `query`."""
    match = isinstance(statement, str) and _GENERATED_STATEMENT.fullmatch(
        "".join(statement.split())
    )
    if not match or match[1] != "".join(query.split()):
        return False
    return bool(re.fullmatch(rf"(?i){_EQUALITY}(and{_EQUALITY})*", match[2]))


def _add_reference_step(
    component: Component,
    flow: FlowBuilder,
    source: RawSettings,
    types: Mapping[str, DataType],
    used_names: Iterable[str],
) -> str:
    """Add a `read` step for the columns `used_names` of `source`, and return its name."""
    if missing := [name for name in used_names if name not in types]:
        raise component.node.create_error(f"the reference has no column '{missing[0]}'")
    columns = {name: format_type(types[name]._replace(length=None)) for name in used_names}
    return flow.add_step(f"{component.name} reference", "read", {**source, "columns": columns})


class _Cache:
    """The cache connection manager of `component`.

    `storage` has the settings of an object variable, or of a Parquet file where SSIS would use a
    cache file. `keys` are the index columns.
    """

    def __init__(self, component: Component) -> None:
        context = component.context
        manager = context.get_manager(component.connection, "CACHE")
        data = manager.data
        path = context.get_connection_string(manager)
        data.ignore("UseEncryption", "RetainData", "ConnectRetryCount", "ConnectRetryInterval")
        self.types: dict[str, DataType] = {}
        self.keys: list[str] = []
        for node in data.get_children("CacheColumns", "CacheColumn"):
            node.ignore("DTSID", "CreationName", "Description")
            self.types[node.require("ObjectName")] = read_type(node, MANAGER_FACETS)
            if node.get_integer("IndexPosition") > 0:
                self.keys.append(node.get("ObjectName"))
        self.storage: RawSettings = {"file": path, "format": "parquet"}
        if not data.get_flag("UseFile"):
            self.storage = {"variable": "cache_" + re.sub(r"\W", "_", manager.name)}
            shared = {"inherit": True} if manager.is_shared else {}
            context.diagnostics.variables[self.storage["variable"]] = {"type": "object", **shared}


def read_cache_transform(component: Component, flow: FlowBuilder) -> None:
    """Add a `write` step to `flow` that fills the cache of `component`."""
    stream = flow.get_input_stream(component.input)
    cache = _Cache(component)
    cache_columns = (
        (column.get_text("CacheColumnName"), column) for column in component.input.columns
    )
    columns = {name: stream[column].name for name, column in cache_columns if name}
    if not columns:
        raise component.node.create_error("no column is mapped")
    settings = {**cache.storage, "columns": shorten_mapping(columns)}
    if component.get_flag("TreatDuplicateKeysAsError"):
        settings["unique"] = cache.keys
    result = flow.chain_step(stream, component.name, "write", settings)
    for port in component.regular_outputs:
        flow.connect(port, result)
