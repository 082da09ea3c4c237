"""Readers for the Expression, Script and Execute Process tasks."""

import re

from packtrain_ssis.control_flow.assignments import read_assignment
from packtrain_ssis.control_flow.connections import reject_azure_flags
from packtrain_ssis.control_flow.tasks.common_settings import read_timeout, resolve_output_variable
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

_DTEXEC = re.compile(r"(?i)(^|[\\/\"])dtexec(\.exe)?\"?\s*$")


def read_expression(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Expression task `node` into a `set` task, or a no-op if it assigns nothing."""
    data = node.require_child("ObjectData", "ExpressionTask")
    text = context.get_constant(node, "Expression", data.get("Expression"))
    assignment = read_assignment(text, data, context)
    return {"set": assignment} if assignment else {"sequence": {}}


def read_script(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Script task `node` into a `python` task that calls its replacement."""
    data = node.find_child("ObjectData", "ScriptProject")
    node.ignore("ObjectData")
    variable_lists = {"Reads": "ReadOnlyVariables", "Writes": "ReadWriteVariables"}
    notes = [
        f"{verb} {names.replace(',', ', ')}."
        for verb, attribute in variable_lists.items()
        if data and (names := data.get(attribute))
    ]
    return {"python": context.get_script_replacement(" ".join(notes))}


def read_process(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Execute Process task `node` into a `process` or `ssis.dtexec` task."""
    data = node.require_child("ObjectData", "ExecuteProcessData")
    data.ignore("WindowStyle", "RequireFullFileName")
    node.ignore_properties("WindowStyle", "RequireFullFileName")
    reject_azure_flags(data, "ExecuteOnProxy")
    program = context.get_setting(node, "Executable", data.get("Executable"))
    arguments = context.get_setting(node, "Arguments", data.get("Arguments"))
    working_directory = context.get_setting(node, "WorkingDirectory", data.get("WorkingDirectory"))
    if not program:
        raise data.create_error("the property Executable is empty")
    timeout = read_timeout(node, data, context)
    if not data.get_flag("TerminateAfterTimeout", True) and timeout:
        raise UnsupportedError("a program that outlives its task", "", data.location)
    success_value = context.get_constant(node, "SuccessValue", data.get("SuccessValue", "0"))
    checks_exit_code = context.get_flag(
        node, "FailTaskIfReturnCodeIsNotSuccessValue", data, default=True
    )
    stdin = data.get("StandardInputVariable")
    stdout = data.get("StandardOutputVariable")
    stderr = data.get("StandardErrorVariable")
    settings = {
        "arguments": arguments,
        "cwd": working_directory,
        "stdin": context.reference_variable(stdin, data) if stdin else None,
        "stdout": stdout and resolve_output_variable(stdout, data, context),
        "stderr": stderr and resolve_output_variable(stderr, data, context),
        "success_codes": [data.parse_integer("SuccessValue", success_value)]
        if checks_exit_code
        else "any",
    }
    settings = omit_defaults(
        settings, arguments="", cwd="", stdout="", stderr="", success_codes=[0]
    )
    # If an expression sets the program, the saved value is the expression's last result.
    names = (program,) if isinstance(program, str) else (program["expr"], data.get("Executable"))
    if any(map(_DTEXEC.search, names)):
        if _is_dtexec_directory(working_directory):
            del settings["cwd"]
        return {"delay_validation": True, **timeout, "ssis.dtexec": settings}
    if isinstance(program, str):
        program = program.strip('"')
    return {"delay_validation": True, **timeout, "process": {"command": [program], **settings}}


def _is_dtexec_directory(working_directory: object) -> bool:
    return isinstance(working_directory, str) and bool(
        re.search(r"(?i)\\DTS\\Binn\\?$", working_directory)
    )
