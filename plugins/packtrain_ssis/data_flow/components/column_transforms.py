"""Readers for Derived Column, Data Conversion, Copy Column, Character Map and Audit."""

from packtrain.expressions import DataType, Family, Kind
from packtrain_ssis.data_flow import locales
from packtrain_ssis.data_flow.column_types import format_type, has_special_text_format
from packtrain_ssis.data_flow.component_model import Column, Component, parse_lineage_id
from packtrain_ssis.data_flow.dispositions import Dispositions, shorten_columns
from packtrain_ssis.data_flow.expressions import format_reference, translate_row_expression
from packtrain_ssis.data_flow.flow_builder import ErrorCodes, Field, FlowBuilder
from packtrain_ssis.translation.output_values import RawSettings

_CONVERSION_CODES = ErrorCodes(-1071607681, -1071607680)
_AUDIT_VARIABLES = (
    *("ExecutionInstanceGUID", "PackageID", "PackageName", "VersionGUID", "StartTime"),
    *("MachineName", "UserName", "TaskName", "TaskID"),
)
_LINGUISTIC = 0x1000000
_CASINGS = {
    flag | linguistic_flag: function
    for flag, function in {0x100: "LOWER", 0x200: "UPPER"}.items()
    for linguistic_flag in (0, _LINGUISTIC)
}
_LOCALE_KEYS = {Family.NUMBER: "decimal_mark", Family.DATE: "date_format"}


class _ColumnStepBuilder:
    """Builds a step that adds the output columns of `component` and replaces the changed ones.

    `targets` pairs each such column with its field. The caller fills `columns` and `dispositions`.
    """

    def __init__(self, component: Component, flow: FlowBuilder) -> None:
        self._component = component
        self._flow = flow
        self.input_stream = flow.get_input_stream(component.input)
        self._output_stream = self.input_stream.fork(self.input_stream.outlet)
        self.targets = [
            (column, self.input_stream[column])
            for column in component.input.columns
            if column.is_changed
        ]
        for column in component.output.columns:
            self.targets.append((column, Field(self._output_stream.add(column), column)))
        self.columns: dict[str, RawSettings] = {}
        self.dispositions = Dispositions()

    def get_source_field(self, column: Column, key: str) -> Field:
        """Return the input field of `column`, which a new column names in its property `key`."""
        if column.is_changed:
            return self.input_stream[column]
        return self.input_stream.find(parse_lineage_id(column.get_text(key)), column)

    def finish(self, kind: str, short_key: str, codes: ErrorCodes | None = None) -> None:
        """Add the step of type `kind`. A column that has only `short_key` gets the short form."""
        component = self._component
        flow = self._flow
        keys = self.dispositions.apply(self.columns)
        if self.columns:
            settings = shorten_columns(self.columns, short_key)
            result = flow.chain_step(self._output_stream, component.name, kind, settings, **keys)
        else:
            result = flow.chain_step(self._output_stream, component.name, "filter", "TRUE")
        flow.connect(component.output, result)
        flow.connect_errors(component, result.outlet, self.input_stream, codes)


def read_derived_column(component: Component, flow: FlowBuilder) -> None:
    """Add a `derive` step for the Derived Column `component` to `flow`."""
    builder = _ColumnStepBuilder(component, flow)
    for column in component.input.columns:
        if not column.is_changed:
            column.ignore("Expression", "FriendlyExpression")
    for column, (name, target) in builder.targets:
        text = translate_row_expression(column, builder.input_stream, component.context)
        builder.columns[name] = {"expr": text, "type": format_type(target.type), "lenient": True}
        builder.dispositions.add_expression(name, column)
    builder.finish("derive", "expr")


def read_data_conversion(component: Component, flow: FlowBuilder) -> None:
    """Add a `convert` step for the Data Conversion `component` to `flow`."""
    builder = _ColumnStepBuilder(component, flow)
    for column, (name, target) in builder.targets:
        source = builder.get_source_field(column, "SourceInputColumnLineageID")
        locale = 0 if column.get_flag("FastParse") else component.locale
        builder.columns[name] = _get_conversion_settings(source, target.type, locale)
        builder.dispositions.add_conversion(name, column, target.type)
    builder.finish("convert", "type", _CONVERSION_CODES)


def _get_conversion_settings(source: Field, target: DataType, locale: int = 0) -> RawSettings:
    """Return the `convert` column that converts `source` to the type `target` in `locale`."""
    source_type = source.column.type
    has_code_page = (
        target.kind in (Kind.STR, Kind.TEXT) and target.code_page != source_type.code_page
    )
    settings: RawSettings = {
        "from": source.name,
        "type": str(target) if has_code_page else format_type(target),
        "lenient": True,
    }
    if target.family is Family.TEXT and has_special_text_format(source_type):
        settings["from_type"] = format_type(source_type)
    if target.family is Family.NUMBER and source_type.kind is Kind.DATE:
        settings["from_type"] = format_type(source_type)
    locale_key = None
    if source_type.family is Family.TEXT:
        locale_key = _LOCALE_KEYS.get(target.family)
    elif source_type.family is Family.NUMBER and target.family is Family.TEXT:
        locale_key = "decimal_mark"
    locale_settings = locales.get_locale_settings(locale)
    if locale_key and locale_key in locale_settings:
        settings[locale_key] = locale_settings[locale_key]
    return settings


def read_copy_column(component: Component, flow: FlowBuilder) -> None:
    """Add a `derive` step for the Copy Column `component` to `flow`."""
    builder = _ColumnStepBuilder(component, flow)
    for column, (name, _) in builder.targets:
        builder.columns[name] = {
            "expr": format_reference(builder.get_source_field(column, "copyColumnId").name)
        }
    builder.finish("derive", "expr")


def read_character_map(component: Component, flow: FlowBuilder) -> None:
    """Add a `derive` step for the Character Map `component` to `flow`. It can only change case."""
    builder = _ColumnStepBuilder(component, flow)
    for column in component.input.columns:
        if not column.is_changed:
            column.ignore("MapFlags")
    for column, (name, target) in builder.targets:
        source = format_reference(builder.get_source_field(column, "InputColumnLineageID").name)
        text = f"{column.get_choice('MapFlags', {0: '', **_CASINGS})}({source})"
        builder.columns[name] = {"expr": text, "type": format_type(target.type)}
        builder.dispositions.add_conversion(name, column, target.type)
    builder.finish("derive", "expr")


def read_audit(component: Component, flow: FlowBuilder) -> None:
    """Add a `derive` step of system variables for the Audit `component` to `flow`."""
    builder = _ColumnStepBuilder(component, flow)
    for column, (name, target) in builder.targets:
        variable = column.get_choice("LineageItemSelected", dict(enumerate(_AUDIT_VARIABLES)))
        value = component.context.reference_variable(f"System::{variable}", column.node)
        # An id is a string, because packtrain's ids need not be GUIDs.
        is_date = target.type.family is Family.DATE
        builder.columns[name] = {**value, "type": "datetime" if is_date else "string"}
    builder.finish("derive", "expr")
