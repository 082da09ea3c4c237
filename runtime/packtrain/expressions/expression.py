"""`Expr`, the public class for an expression."""

from collections.abc import Sequence
from typing import Any

from packtrain.expressions.evaluator import Evaluator, compile_evaluator
from packtrain.expressions.parser import parse_expression
from packtrain.expressions.syntax_tree import Cast
from packtrain.expressions.typed_tree import Input, TypedNode
from packtrain.expressions.types import DataType
lazy from packtrain.expressions.type_checker import check_types


class Expr:
    """The SSIS expression `text`, parsed on creation and type-checked once per set of types.

    `references` lists the variables and columns that it reads.
    """

    __slots__ = ("_compiled", "_tree", "references", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self._tree, self.references = parse_expression(text)
        self._compiled: dict[tuple[DataType, ...], tuple[TypedNode, Evaluator]] = {}

    @property
    def is_cast(self) -> bool:
        """True if the outermost operation is a cast, which then declares the result's type."""
        return isinstance(self._tree, Cast)

    def check(self, types: Sequence[DataType]) -> TypedNode:
        """Return the typed tree, given the `types` of `references`, or raise `ExpressionError`."""
        return self._compile(tuple(types))[0]

    def evaluate(self, types: Sequence[DataType] = (), values: Sequence[Any] = ()) -> Any:
        """Return the result, given the `types` and `values` of `references`."""
        return self._compile(tuple(types))[1](values)

    def _compile(self, types: tuple[DataType, ...]) -> tuple[TypedNode, Evaluator]:
        if types not in self._compiled:
            inputs = (Input(data_type, index) for index, data_type in enumerate(types))
            typed = check_types(self._tree, dict(zip(self.references, inputs, strict=True)))
            self._compiled[types] = typed, compile_evaluator(typed)
        return self._compiled[types]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Expr({self.text!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.text,)
