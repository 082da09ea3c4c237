"""Compiling a typed tree to DuckDB SQL."""

from collections.abc import Sequence
from datetime import tzinfo

from packtrain.expressions.evaluator import fold_constants
from packtrain.expressions.nanoseconds import get_nanosecond
from packtrain.expressions.typed_tree import Call, Constant, Input, TypedNode, flatten_call_chain
from packtrain.expressions.types import DataType, Family, Kind

# DuckDB recurses over an expression, and plans deep ones slowly.
_MAX_DEPTH = 40
_MAX_LENGTH = 50_000
# An argument longer than this is bound to a name, since repeating it would grow exponentially.
_MAX_REPEATED_LENGTH = 400
# DuckDB's TRY rejects error(), but catches a cast that fails.
_RAISE_SQL = "CAST(CAST('?' AS INTEGER) AS VARCHAR)"
_SQL_TYPES_BY_BITS = {8: "TINYINT", 16: "SMALLINT", 32: "INTEGER", 64: "BIGINT"}
_SQL_TYPES_BY_KIND = {Kind.R4: "FLOAT", Kind.R8: "DOUBLE", Kind.DBDATE: "DATE"}
_SQL_TYPES_BY_FAMILY = {
    Family.TEXT: "VARCHAR",
    Family.DATE: "TIMESTAMP",
    Family.TIME: "TIME",
    Family.BOOLEAN: "BOOLEAN",
    Family.GUID: "UUID",
    Family.BYTES: "BLOB",
}


class _NoSqlError(Exception):
    """The expression has no equivalent in SQL, or that would be too large."""


def get_sql_type(data_type: DataType) -> str:
    """Return the name of the DuckDB type for `data_type`."""
    if data_type.is_integer:
        return "U" * data_type.is_unsigned + _SQL_TYPES_BY_BITS[data_type.bits]
    if data_type.is_exact:
        integer_digits, scale = data_type.digits
        return f"DECIMAL({integer_digits + scale},{scale})"
    return _SQL_TYPES_BY_KIND.get(data_type.kind) or _SQL_TYPES_BY_FAMILY[data_type.family]


def compile_sql(node: TypedNode, inputs: Sequence[str]) -> str | None:
    """Return SQL that gives the evaluator's result for `node` or raises, or else None.

    `inputs` contains the SQL for each of the expression's references. The clock is read now. Run
    the SQL with DuckDB's optimizer off, which would otherwise drop operands and their errors.
    No input may have digits below a microsecond.
    """
    try:
        return _Compiler(inputs).compile(fold_constants(node, {}), 0)
    except _NoSqlError:
        return None


class _Compiler:
    def __init__(self, inputs: Sequence[str]) -> None:
        self._inputs = inputs
        self._zones: set[tzinfo] = set()
        self._binding_count = 0

    def compile(self, node: TypedNode, depth: int) -> str:
        leaf, calls = flatten_call_chain(node)
        depth += len(calls)
        if depth > _MAX_DEPTH or not all(_has_sql_type(part.type) for part in (leaf, *calls)):
            raise _NoSqlError
        text = self._compile_leaf(leaf)
        for height, call in enumerate(calls):
            other_arguments = [
                self.compile(argument, depth - height) for argument in call.arguments[1:]
            ]
            text = self._compile_call(call, [text, *other_arguments])
        return text

    def _compile_leaf(self, leaf: TypedNode) -> str:
        if isinstance(leaf, Input):
            text = self._inputs[leaf.index]
            if leaf.type.is_float:  # DuckDB orders NaN above every number, unlike Python
                return _add_guard(text, f"isnan({text})", leaf.type)
            return text
        if isinstance(leaf, Constant):
            return f"CAST({self._compile_literal(leaf)} AS {get_sql_type(leaf.type)})"
        return self._compile_call(leaf, [])

    def _compile_literal(self, constant: Constant) -> str:
        value = constant.value
        if value is None:
            return "NULL"
        if isinstance(value, bytes):
            return f"from_hex('{value.hex()}')"
        if get_nanosecond(value):
            raise _NoSqlError
        if zone := getattr(value, "tzinfo", None):
            self._zones.add(zone)  # local times are comparable within one zone
            value = value.replace(tzinfo=None)
        text = format(value, "f" if constant.type.is_exact else "")
        if len(self._zones) > 1 or "\0" in text or value != value:
            raise _NoSqlError
        return "'" + text.replace("'", "''") + "'"

    def _compile_call(self, call: Call, arguments: list[str]) -> str:
        # Beside a constant NULL, DuckDB would skip the other operands and their errors.
        has_null = any(
            isinstance(argument, Constant) and argument.value is None for argument in call.arguments
        )
        if call.sql is None or (has_null and not call.lazy):
            raise _NoSqlError
        template = call.sql
        if call.type.is_float and not call.lazy:
            template = f"({template}) + 0"  # turns -0.0 into 0.0, as the evaluator does
        template = f"CAST({template} AS {get_sql_type(call.type)})"
        if call.fallback_condition:
            template = _add_guard(template, call.fallback_condition, call.type)
        bindings = {}
        eager_arguments = arguments[:1] if call.lazy else arguments
        for index, argument in enumerate(eager_arguments):
            if len(argument) > _MAX_REPEATED_LENGTH and template.count(f"{{{index}}}") > 1:
                self._binding_count += 1
                arguments[index] = f"argument_{self._binding_count}"
                bindings[arguments[index]] = argument
        text = template.format(*arguments)
        if bindings:
            text = f"invoke(lambda {', '.join(bindings)}: {text}, {', '.join(bindings.values())})"
        if len(text) > _MAX_LENGTH:
            raise _NoSqlError
        return text


def _has_sql_type(data_type: DataType) -> bool:
    is_unbounded = data_type.is_exact and data_type.scale is None
    return not is_unbounded and data_type.kind not in (Kind.OBJECT, Kind.DBTIMESTAMPOFFSET)


def _add_guard(text: str, condition: str, result_type: DataType) -> str:
    """Return SQL that raises where `condition` is true, and is otherwise `text`."""
    failure = f"CAST({_RAISE_SQL} AS {get_sql_type(result_type)})"
    return f"(CASE WHEN {condition} THEN {failure} ELSE {text} END)"
