"""Selects the reader for each SSIS task type."""

import re
from collections.abc import Callable, Mapping

from packtrain_ssis.control_flow.tasks import (
    data_flow,
    files,
    mail,
    packages,
    script_and_process,
    sql,
)
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings

_READERS: Mapping[str, Callable[[Node, TranslationContext], RawSettings]] = {
    "BulkInsertTask": data_flow.read_bulk_insert,
    "DbMaintenanceTSQLExecuteTask": sql.read_maintenance_sql,
    "ExecutePackageTask": packages.read_call,
    "ExecuteProcess": script_and_process.read_process,
    "ExecuteSQLTask": sql.read_sql,
    "ExpressionTask": script_and_process.read_expression,
    "FileSystemTask": files.read_file_system,
    "FtpTask": files.read_ftp,
    "Pipeline": data_flow.read_data_flow,
    "ScriptTask": script_and_process.read_script,
    "SendMailTask": mail.read_mail,
}
_KIND_ALIASES = {
    "SQLTask": "ExecuteSQLTask",
    "PipelineTask": "Pipeline",
    "pipeline": "Pipeline",
    "ExecuteProcessTask": "ExecuteProcess",
}


def get_task_kind(node: Node) -> str:
    """Return the task type of `node`, independent of the package format.

    For example, `SSIS.Pipeline.3` and `Microsoft.Pipeline` both give `Pipeline`.
    """
    kind = (node.get("CreationName") or node.get("ExecutableType")).partition(",")[0]
    match = re.fullmatch(r"(?:STOCK:|(?:Microsoft|SSIS|DTS)\.(?:\w+\.)*?)(\w+)(?:\.\d+)?", kind)
    if match:
        kind = match[1]
    elif kind.startswith("{"):  # A class id: use the tag of the task's settings.
        object_data = [child for child in node.nodes if child.tag == "ObjectData" and child.nodes]
        if object_data:
            kind = object_data[0].nodes[0].tag
    return _KIND_ALIASES.get(kind, kind)


def read_action(node: Node, context: TranslationContext) -> RawSettings:
    """Return the type key and settings of the task `node`, with any common keys that they need."""
    kind = get_task_kind(node)
    if kind not in _READERS:
        raise UnsupportedError(f"unsupported task {kind}", "", node.location)
    if kind != "ScriptTask" and not any(
        child.nodes for child in node.nodes if child.tag == "ObjectData"
    ):
        raise node.create_error("the task was never set up")
    return _READERS[kind](node, context)
