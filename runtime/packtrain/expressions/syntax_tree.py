"""The tree that the parser builds."""

from typing import Any, NamedTuple

from packtrain.expressions.types import DataType


class Variable(NamedTuple):
    """`@name`, or `@[namespace::name]`."""

    name: str
    namespace: str | None = None

    def __str__(self) -> str:
        return f"@[{self.namespace}::{self.name}]" if self.namespace else f"@{self.name}"


class Column(NamedTuple):
    """`name`, `[a name]` or `[source].[name]`. A lineage ID keeps its `#` in the name."""

    name: str
    source: str = ""

    def __str__(self) -> str:
        return f"[{self.source}].[{self.name}]" if self.source else self.name


class Literal(NamedTuple):
    """A number, string or Boolean constant."""

    value: Any
    type: DataType


class Operation(NamedTuple):
    """An operator or a function, by its symbol or upper-case name."""

    name: str
    operands: tuple[Node, ...]


class Cast(NamedTuple):
    """A cast or, with no operand, a typed NULL."""

    type_name: str
    parameters: tuple[Node, ...]
    operand: Node | None


type Reference = Variable | Column
type Node = Variable | Column | Literal | Operation | Cast
