"""However deep, long or malformed an expression is, it gives a value or an ExpressionError."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain.errors import ExpressionError
from packtrain.expressions import Expr, compile_sql, fold_constants, types

NESTINGS = {
    "brackets": lambda depth: "(" * depth + "x" + ")" * depth,
    "functions": lambda depth: "ABS(" * depth + "x" + ")" * depth,
    "last arguments": lambda depth: "REPLACENULL(x, " * depth + "x" + ")" * depth,
    "casts": lambda depth: "(DT_I8)(DT_I4)" * (depth // 2) + "(DT_I2)" * (depth % 2) + "x",
    "signs": lambda depth: "~" * depth + "x",
    "else branches": lambda depth: "FALSE ? 0 : " * depth + "x",
    "then branches": lambda depth: "TRUE ? " * depth + "x" + " : 0" * depth,
}


def evaluate(text):
    expression = Expr(text)
    count = len(expression.references)
    tree = expression.check([types.I4] * count)
    compile_sql(tree, ["x"] * count)
    fold_constants(tree, dict.fromkeys(range(count), 1))
    return expression.evaluate([types.I4] * count, [1] * count)


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_nesting_is_limited_to_200(nest):
    assert evaluate(nest(200)) == 1
    for depth in (201, 50_000):
        with pytest.raises(ExpressionError, match="nested more than 200 deep"):
            Expr(nest(depth))


@pytest.mark.parametrize(
    ("term", "symbol", "value"), [("x", "+", 5000), ("x == 1", "&&", True), ('""', "+", "")]
)
def test_flat_operator_chain_has_no_length_limit(term, symbol, value):
    assert evaluate(f" {symbol} ".join([term] * 5000)) == value


@pytest.mark.parametrize(
    "text",
    [
        "(DT_I8)1e300",
        '(DT_I4)"1e999"',
        "(DT_DATE)1e300",
        'DATEADD("ms", 9223372036854775807L, GETDATE())',
        'REPLICATE("ab", 9223372036854775807L)',
        '(DT_DBTIMESTAMP)"0001-01-01 00:00:00 +14:00"',
        '(DT_WSTR,x)"a"',
        "9" * 5000,
        "1e" + "9" * 5000,
    ],
    ids=lambda text: text[:40],
)
def test_extreme_values_raise_expression_error(text):
    with pytest.raises(ExpressionError):
        evaluate(text)


def test_codepoint_accepts_a_lone_surrogate():
    assert Expr("CODEPOINT(x)").evaluate([types.STRING], ["\udcff"]) == 0xDCFF


TOKENS = [
    *[
        "x",
        "@v",
        "@[a::b]",
        "[c",
        "d]",
        "[",
        "]",
        "#1",
        "#{a}",
        ".",
        ",",
        "(",
        "(",
        ")",
        ")",
        "?",
        ":",
        "+",
        "-",
        "*",
        "/",
        "%",
        "~",
        "!",
        "&",
        "&&",
        "|",
        "^",
        "==",
        "<",
        "=",
        "'",
        "\\",
        "@",
    ],
    *[
        "0",
        "1",
        "1.5",
        ".",
        "1e9",
        "1e",
        "0x",
        "0xFu",
        "4UL",
        "2f",
        "99999999999",
        '""',
        '"a"',
        '"d"',
        '"\\x0041"',
        '"\\xD800"',
        '"\\q"',
        '"',
    ],
    *[
        "TRUE",
        "NULL",
        "DT_I4",
        "DT_WSTR",
        "DT_NUMERIC",
        "DT_DATE",
        "DT_GUID",
        "DT_BYTES",
        "DT_STR",
        "1252",
        "DT_",
        "é",
        "²",
        "٣",
    ],
    *[
        "LEN(",
        "ROUND(",
        "TOKEN(",
        "DATEADD(",
        "GETDATE()",
        "ISNULL(",
        "NULL(",
        "POWER(",
        "HEX(",
        "(DT_I4)",
        "(DT_DATE)",
    ],
]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(TOKENS) | st.text(max_size=2), max_size=9), st.sampled_from(["", " "])
)
def test_random_tokens_raise_only_expression_error(tokens, separator):
    with suppress(ExpressionError):
        evaluate(separator.join(tokens))
