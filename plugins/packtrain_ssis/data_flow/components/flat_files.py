"""Readers for the Flat File source and destination."""

from packtrain.expressions import Family
from packtrain_ssis.data_flow import locales
from packtrain_ssis.data_flow.component_model import Column, Component
from packtrain_ssis.data_flow.components.source_destination import (
    SourceBuilder,
    get_destination_fields,
    get_text_format_types,
)
from packtrain_ssis.data_flow.flat_file_layout import LINE_ENDS, FlatFileLayout
from packtrain_ssis.data_flow.flow_builder import ErrorCodes, FlowBuilder, Stream, shorten_mapping
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import (
    RawSettings,
    create_expression,
    format_operand,
    omit_defaults,
)

_ERROR_CODES = ErrorCodes(-1071607676, -1071607675)
_NO_DELIMITER = "\x1f"
"""The delimiter for a file with one column: a character that does not occur in text."""


def read_source(component: Component, flow: FlowBuilder) -> None:
    """Add a `read` step for the Flat File Source `component` to `flow`."""
    layout = FlatFileLayout(
        component.context.get_manager(component.connection, "FLATFILE"), component.context
    )
    locale_settings = locales.get_locale_settings(
        component.explicit_locale or max(layout.locale, 0) or component.locale
    )
    mapped_columns = {
        external.name: column for external, column in component.output.get_column_mappings()
    }
    builder = SourceBuilder(component)
    for name, width, *_ in layout.columns:
        settings: RawSettings = {"width": width} if width else {}
        if column := mapped_columns.pop(name, None):
            builder.add(column, **settings, **_get_parse_settings(column, locale_settings))
        else:
            builder.add_unused(name, **settings)
    if mapped_columns:
        raise component.node.create_error(
            f"the connection manager has no column '{next(iter(mapped_columns))}'"
        )
    settings = _get_file_settings(layout) | _get_row_settings(layout, builder) | locale_settings
    if layout.is_unicode:
        settings["encoding"] = "utf-16-le"  # Unlike utf-16, it needs no byte-order mark.
    if not component.get_flag("RetainNulls"):
        settings["zero_for_empty"] = True
    error_rows = Stream()
    if component.error_output and component.error_output.consumer:
        for column in component.error_output.columns:
            if column.node.get("specialFlags") in ("", "0"):
                settings["raw_line"] = error_rows.add(column)
    step = builder.add_read_step(flow, settings)
    _add_file_name(component, flow, layout, builder.stream)
    flow.connect_errors(component, step, error_rows, _ERROR_CODES)


def _get_parse_settings(column: Column, locale_settings: RawSettings) -> RawSettings:
    if column.get_flag("UseBinaryFormat"):
        raise UnsupportedError("unsupported value of UseBinaryFormat", "true", column.node.location)
    ignores_locale = column.get_flag("FastParse") and column.type.family is Family.NUMBER
    return {"decimal_mark": "."} if ignores_locale and "decimal_mark" in locale_settings else {}


def _get_file_settings(layout: FlatFileLayout) -> RawSettings:
    has_csv_extension = isinstance(layout.path, str) and layout.path.lower().endswith(
        (".csv", ".txt")
    )
    settings: RawSettings = {"file": layout.path, "encoding": layout.encoding}
    if layout.is_fixed:
        settings["format"] = "fixed"
    else:
        settings["format"] = None if has_csv_extension else "csv"
        settings |= {"delimiter": layout.delimiter or _NO_DELIMITER, "quote": layout.quote}
    return omit_defaults(settings, encoding="utf-8", quote='"')


def _get_row_settings(layout: FlatFileLayout, builder: SourceBuilder) -> RawSettings:
    """Return the settings for line ends, the header and skipped rows.

    If each row ends in a delimiter, add an unused last column to `builder`.
    """
    settings: RawSettings = {}
    if layout.delimiter and layout.line_end in [layout.delimiter + end for end in LINE_ENDS]:
        builder.add_unused("row end")
    elif layout.line_end not in LINE_ENDS:
        settings["line_end"] = layout.line_end
    has_same_line_end = layout.header_line_end in ("", layout.line_end) or (
        layout.header_line_end.endswith(LINE_ENDS) and not settings
    )
    if layout.header_rows_to_skip and not has_same_line_end:
        raise UnsupportedError("unsupported HeaderRowDelimiter", repr(layout.header_line_end))
    skip_counts = [layout.header_rows_to_skip]
    header = layout.has_header
    if header is True and not layout.data_rows_to_skip and not layout.is_fixed:
        settings["by_position"] = True
    else:
        settings["header"] = False
        skip_counts += [
            f"({header} ? 1 : 0)" if isinstance(header, str) else int(header),
            layout.data_rows_to_skip,
        ]
    if any(isinstance(count, str) for count in skip_counts):
        settings["skip_rows"] = create_expression(
            " + ".join(str(count) for count in skip_counts if count)
        )
    elif any(skip_counts):
        settings["skip_rows"] = sum(map(int, skip_counts))
    return settings


def _add_file_name(
    component: Component, flow: FlowBuilder, layout: FlatFileLayout, stream: Stream
) -> None:
    """Add a `derive` step for the file name column of `component`, if it has one."""
    name = component.get_text("FileNameColumnName")
    for column in component.output.columns:
        if not component.output.find_external(column):
            column.ignore("FastParse", "UseBinaryFormat", "FileNameColumn")
            if column.name != name:
                raise column.node.create_error(
                    f"'{column.name}' is mapped to no column of the file"
                )
            stream = stream.fork(stream.outlet)
            derived = {stream.add(column): format_operand(layout.path)}
            stream = flow.chain_step(stream, f"{component.name} file name", "derive", derived)
            flow.connect(component.output, stream)


def read_destination(component: Component, flow: FlowBuilder) -> None:
    """Add a `write` step for the Flat File Destination `component` to `flow`."""
    layout = FlatFileLayout(
        component.context.get_manager(component.connection, "FLATFILE"), component.context
    )
    stream = flow.get_input_stream(component.input)
    fields = get_destination_fields(component, flow)
    columns = layout.columns
    if unknown_names := fields.keys() - {column.name for column in columns}:
        raise component.node.create_error(
            f"the connection manager has no column '{min(unknown_names)}'"
        )
    if layout.is_fixed and columns[-1].name not in fields and not columns[-1].width:
        columns = columns[:-1]  # The designer adds this column only for the row delimiter.
    names = {name: field.name for name, field in fields.items()}
    if unmapped := [column.name for column in columns if column.name not in fields]:
        stream = stream.fork(stream.outlet)
        blank = stream.reserve_name("blank")
        names |= dict.fromkeys(unmapped, blank)
        stream = flow.chain_step(stream, f"{component.name} blank", "derive", {blank: '""'})
    locale_settings = locales.get_locale_settings(
        component.explicit_locale or max(layout.locale, 0) or component.locale
    )
    header = layout.has_header
    settings = _get_file_settings(layout) | {
        "line_end": layout.line_end,
        "mode": _read_write_mode(component),
        "preamble": component.get_setting("Header") or None,
        "header": create_expression(header) if isinstance(header, str) else header,
        "decimal_mark": locale_settings.get("decimal_mark"),
        "lenient": True,
        "columns": shorten_mapping({column.name: names[column.name] for column in columns}),
        "types": get_text_format_types(fields.values()),
    }
    escapes_quotes = component.get_flag("EscapeQualifier")
    if layout.is_fixed:
        settings["widths"] = {column.name: column.width for column in columns if column.width}
    elif layout.quote:
        settings["quote_columns"] = [column.name for column in columns if column.is_quoted]
        settings["double_quotes"] = escapes_quotes
    settings = omit_defaults(settings, header=True, line_end="\n", double_quotes=True)
    flow.add_step(component.name, "write", settings, stream)


def _read_write_mode(component: Component) -> RawSettings | str | None:
    overwrite = component.get_setting("Overwrite") or "true"
    if isinstance(overwrite, str):
        return None if component.node.parse_flag("Overwrite", overwrite) else "append"
    return create_expression(f'(DT_BOOL){format_operand(overwrite)} ? "replace" : "append"')
