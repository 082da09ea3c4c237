"""Output parameters and `@name` markers for SQL Server, as variables of the batch.

pyodbc binds neither. So the batch declares them first, and selects the outputs last.
"""

import re
from collections.abc import Mapping
from typing import Any

from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain.expressions import DataType, Family, Kind, infer_type
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.splitter import Statement, parse_statements, split_statements
from packtrain_sql.session.interface import OutputParameter

_OUTPUT_PREFIX = "packtrain_output_"
_NAME_PART = r"""(?:\[(?:[^\]]|\]\])+\]|"[^"]+"|[\w#$;]*)"""
_CALL = re.compile(
    rf"\{{\s*(?P<status>@\w+\s*=)?\s*call\s+(?P<name>{_NAME_PART}(?:\.{_NAME_PART})*)"
    r"\s*(?:\((?P<arguments>.*)\))?\s*\}[\s;]*",
    re.IGNORECASE | re.DOTALL,
)
_SQL_TYPE_BY_FAMILY = {
    Family.TEXT: "NVARCHAR(MAX)",
    Family.BOOLEAN: "BIT",
    Family.DATE: "DATETIME2",
    Family.TIME: "TIME",
    Family.GUID: "UNIQUEIDENTIFIER",
    Family.BYTES: "VARBINARY(MAX)",
    Family.OBJECT: "NVARCHAR(MAX)",
}
_MAX_NVARCHAR_LENGTH = 4000
_MARKER = "\0"
"""Represents a parameter marker while a batch is rewritten."""


def _to_sql_type(data_type: DataType, value: Any = None) -> str:
    """Return the SQL Server type for a parameter of `data_type` with the initial `value`."""
    if data_type.is_integer:
        if data_type.kind is Kind.UI8:
            return "DECIMAL(20,0)"
        return "INT" if data_type.range.stop <= 2**31 else "BIGINT"
    if data_type.is_float:
        return "FLOAT"
    if data_type.is_exact:
        scale = 10 if data_type.scale is None else data_type.scale
        return f"DECIMAL({data_type.precision or 38},{scale})"
    if data_type.kind is Kind.DBDATE:
        return "DATE"
    if data_type.kind is Kind.DBTIMESTAMPOFFSET or getattr(value, "tzinfo", None):
        return "DATETIMEOFFSET"
    return _SQL_TYPE_BY_FAMILY[data_type.family]


def get_parameter_type(value: Any) -> str:
    """Return the SQL Server type with which to declare a variable for the parameter `value`."""
    if isinstance(value, OutputParameter):
        return _to_sql_type(value.type, value.value)
    if type(value) is int and abs(value) < 2**31:
        return "INT"
    if value is None or (isinstance(value, str) and len(value) * 2 <= _MAX_NVARCHAR_LENGTH):
        return f"NVARCHAR({_MAX_NVARCHAR_LENGTH})"
    return _to_sql_type(infer_type(value), value)


def bind_script(script: str, parameters: Parameters, dialect: Dialect) -> list[Statement]:
    """Split `script` into batches, each of which declares the `parameters` that it uses."""
    named_values: dict[str, Any] = {}
    if isinstance(parameters, Mapping):
        marker_names = {
            name for batch in split_statements(script, dialect, "name") for name in batch.values
        }
        named_values = {
            f"@{name.removeprefix('@')}": value
            for name, value in parameters.items()
            if name not in marker_names
        }
    return [
        _declare_variables(batch, named_values)
        for batch in parse_statements(script, parameters, dialect)
    ]


def _declare_variables(batch: Statement, named_values: Mapping[str, Any]) -> Statement:
    """Declare the outputs of `batch` and the `named_values` that it uses. Select the outputs."""
    used_names = set(re.findall(r"@[\w@#$]+", batch.code))
    variables = {name: value for name, value in named_values.items() if name.upper() in used_names}
    replacements = []
    for value in batch.values:
        replacement = _MARKER
        if isinstance(value, OutputParameter):
            replacement = f"@{_OUTPUT_PREFIX}{len(variables) + 1}"
            variables[replacement] = value
        replacements.append(replacement)
    if not variables:
        return batch
    if _MARKER in batch.text:
        raise DatabaseError("the SQL contains a NUL character")

    outputs = {
        name: value for name, value in variables.items() if isinstance(value, OutputParameter)
    }
    declarations = []
    values = []
    for name, value in variables.items():
        declaration = f"{name} {get_parameter_type(value)}"
        initial_value = value.value if isinstance(value, OutputParameter) else value
        if initial_value is not None:
            declaration += f" = {_MARKER}"
            values.append(initial_value)
        declarations.append(declaration)
    values += [value for value in batch.values if not isinstance(value, OutputParameter)]

    body = _rewrite_as_exec(batch.render(replacements.__getitem__))
    # DECLARE shares the batch's first line, so that the server's line numbers are unchanged.
    text = f"DECLARE {', '.join(declarations)}; {body}"
    if outputs:
        columns = (f"{name} AS {_OUTPUT_PREFIX}{number}" for number, name in enumerate(outputs, 1))
        text += f"\n;SELECT {', '.join(columns)}"
    return batch._replace(
        parts=tuple(text.split(_MARKER)),
        values=tuple(values),
        outputs=tuple(output.name for output in outputs.values()),
    )


def _rewrite_as_exec(text: str) -> str:
    """Rewrite an ODBC `{call}` or a lone procedure name as EXEC. Neither can follow DECLARE."""
    if call := _CALL.fullmatch(text):
        arguments = re.sub(rf"@{_OUTPUT_PREFIX}\d+", r"\g<0> OUTPUT", call["arguments"] or "")
        return " ".join(filter(None, ("EXEC", call["status"], call["name"], arguments)))
    if re.match(r'\[|"|\w+\.', text):
        return f"EXEC {text}"
    return text


def extract_outputs(batch: Statement, results: list[QueryResult]) -> list[QueryResult]:
    """Return `results` with the last one converted to the output parameters of `batch`."""
    if not batch.outputs:
        return results
    *batch_results, output_result = results
    if output_result.columns[:1] != (f"{_OUTPUT_PREFIX}1",):
        raise DatabaseError("the batch returned before its output parameters could be read")
    outputs = tuple(zip(batch.outputs, output_result.values[0], strict=True))
    return [*batch_results, QueryResult((), [], None, outputs)]
