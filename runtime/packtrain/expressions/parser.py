"""Parsing an expression into a syntax tree, by precedence climbing."""

from packtrain.errors import ExpressionError
from packtrain.expressions.lexer import Token, parse_number_literal, parse_string_literal, tokenize
from packtrain.expressions.syntax_tree import (
    Cast,
    Column,
    Literal,
    Node,
    Operation,
    Reference,
    Variable,
)
from packtrain.expressions.types import BOOL

MAX_NESTING = 200

_OPERATORS_BY_PRECEDENCE = ("?", "||", "&&", "|", "^", "&", "== !=", "< > <= >=", "+ -", "* / %")
_PRECEDENCE = {
    symbol: precedence
    for precedence, row in enumerate(_OPERATORS_BY_PRECEDENCE)
    for symbol in row.split()
}
_UNARY_PRECEDENCE = len(_OPERATORS_BY_PRECEDENCE)


def parse_expression(text: str) -> tuple[Node, tuple[Reference, ...]]:
    """Return the syntax tree of `text`, and the variables and columns that it reads."""
    parser = _Parser(tokenize(text))
    tree = parser.parse_expression()
    parser.expect("", "an operator")
    return tree, tuple(parser.references)


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.references: dict[Reference, None] = {}
        self._tokens = tokens[::-1]  # a stack, with the next token last
        self._depth = 0

    def parse_expression(self, min_precedence: int = 0) -> Node:
        if self._depth > MAX_NESTING:
            raise ExpressionError(f"the expression is nested more than {MAX_NESTING} deep")
        self._depth += 1
        left = self._parse_operand()
        while (precedence := _PRECEDENCE.get(self._tokens[-1].text, -1)) >= min_precedence:
            symbol = self._tokens.pop().text
            if symbol == "?":
                true_branch = self.parse_expression()
                self.expect(":")
                left = Operation("?:", (left, true_branch, self.parse_expression()))
            else:
                left = Operation(symbol, (left, self.parse_expression(precedence + 1)))
        self._depth -= 1
        return left

    def expect(self, text: str, description: str = "") -> None:
        if not self._accept(text):
            raise self._tokens[-1].create_error(f"expected {description or text}")

    def _accept(self, text: str) -> bool:
        if self._tokens[-1].text != text:
            return False
        self._tokens.pop()
        return True

    def _parse_operand(self) -> Node:
        token = self._tokens.pop()
        match token.kind, token.text.upper():
            case "number", _:
                return parse_number_literal(token)
            case "string", _:
                return parse_string_literal(token)
            case "variable", _:
                namespace, _, name = token.text[1:].strip("[]").rpartition("::")
                return self._record_reference(Variable(name, namespace or None))
            case "name", "TRUE" | "FALSE" as word:
                return Literal(word == "TRUE", BOOL)
            case "name", "NULL":
                self.expect("(", "a type, as in NULL(DT_I4)")
                return Cast(*self._parse_type(), None)
            case "name", function if self._accept("("):
                if self._accept(")"):
                    return Operation(function, ())
                return Operation(function, self._parse_list_tail(self.parse_expression()))
            case "name" | "column", _:
                return self._record_reference(self._parse_column(token))
            case "symbol", "(" if self._tokens[-1].text.upper().startswith("DT_"):
                return Cast(*self._parse_type(), self.parse_expression(_UNARY_PRECEDENCE))
            case "symbol", "(":
                inner = self.parse_expression()
                self.expect(")")
                return inner
            case "symbol", "-" if self._tokens[-1].kind == "number":
                return parse_number_literal(self._tokens.pop(), negative=True)
            case "symbol", "-" | "!" | "~" as symbol:
                return Operation(f"unary {symbol}", (self.parse_expression(_UNARY_PRECEDENCE),))
        raise token.create_error("expected a value")

    def _parse_type(self) -> tuple[str, tuple[Node, ...]]:
        name = self._tokens.pop()
        if name.kind != "name":
            raise name.create_error("expected a type such as DT_I4")
        return name.text, self._parse_list_tail()

    def _parse_list_tail(self, *first: Node) -> tuple[Node, ...]:
        items = list(first)
        while self._accept(","):
            items.append(self.parse_expression())
        self.expect(")")
        return tuple(items)

    def _parse_column(self, first: Token) -> Column:
        if not self._accept("."):
            return Column(first.text.strip("[]"))
        second = self._tokens.pop()
        if second.kind not in ("name", "column"):
            raise second.create_error("expected a column")
        return Column(second.text.strip("[]"), first.text.strip("[]"))

    def _record_reference(self, reference: Reference) -> Reference:
        self.references[reference] = None
        return reference
