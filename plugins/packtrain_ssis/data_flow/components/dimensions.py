"""The reader for Slowly Changing Dimension, which routes rows for other components to write."""

from packtrain_ssis.data_flow.component_model import Component
from packtrain_ssis.data_flow.components.lookups import SQL_SERVER_COLLATION, format_non_text_types
from packtrain_ssis.data_flow.flow_builder import FlowBuilder, shorten_mapping
from packtrain_ssis.data_flow.table_metadata import find_table_name, get_column_types, record_table
from packtrain_ssis.translation.output_values import RawSettings, concatenate, omit_defaults

_ROLES = {0: "other", 1: "keys", 2: "type1", 3: "type2", 4: "fixed"}
_OUTPUTS = ("", "new", "fixed", "type1", "type2", "inferred")
"""The outputs of a `changes` step, in SSIS's fixed order. Their SSIS names can vary."""


def read_slowly_changing_dimension(component: Component, flow: FlowBuilder) -> None:
    """Add a `changes` step for `component` to `flow`, and connect its six outputs."""
    component.ignore("DefaultCodePage", "CommandTimeout")
    stream = flow.get_input_stream(component.input)
    port = component.input
    if len(component.regular_outputs) != len(_OUTPUTS):
        raise component.node.create_error(
            f"a Slowly Changing Dimension has {len(_OUTPUTS)} outputs"
        )
    roles: dict[str, dict[str, str]] = {role: {} for role in _ROLES.values()}
    for column in port.columns:
        role = roles[column.get_choice("ColumnType", _ROLES)]
        role[(port.find_external(column) or column).name] = stream[column].name
    del roles["other"]
    query = component.get_setting("SqlCommand")
    current_row_condition = component.get_setting("CurrentRowWhere")
    if not query or not roles["keys"]:
        raise component.node.create_error(
            "a Slowly Changing Dimension needs a table and a business key"
        )
    external_types = get_column_types(port.externals)
    record_table(component.context, find_table_name(query), external_types)
    conditions = [current_row_condition] if current_row_condition else []
    if not component.get_choice("IncomingRowChangeType", {0: False, 1: True}, 1):
        conditions = ["1 = 0"]  # Every row is new.
    indicator = component.get_text("InferredMemberIndicator").strip("[]")
    rejected_outputs = []
    if component.get_flag("FailOnFixedAttributeChange", True) and roles["fixed"]:
        rejected_outputs.append("fixed")
    if component.get_flag("FailOnLookupFailure"):
        rejected_outputs.append("new")
    compared_types = {
        name: external_types[name]
        for role in roles.values()
        for name in role
        if name in external_types
    }
    settings: RawSettings = {
        "connection": component.context.get_database_connection(component.connection),
        "query": concatenate(query, " WHERE ", *conditions) if conditions else query,
        **{role: shorten_mapping(columns) for role, columns in roles.items()},
        "inferred": indicator if component.get_flag("EnableInferredMember") and indicator else None,
        "types": format_non_text_types(compared_types),
        **SQL_SERVER_COLLATION,
        "type1_with_type2": component.get_flag("UpdateChangingAttributeHistory") or None,
        "refuse": rejected_outputs,
    }
    settings = omit_defaults(settings)
    step = flow.add_step(component.name, "changes", settings, stream)
    for name, output in zip(_OUTPUTS, component.regular_outputs, strict=True):
        rows = stream.fork(f"{step}.{name}".rstrip("."))
        if (name == "new" or name in settings) and name not in rejected_outputs:
            flow.connect_or_drop(output, rows)
        else:
            flow.connect(output, rows)
