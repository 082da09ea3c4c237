"""The T-SQL lexer, and the parts of sqlglot that the adapter depends on."""

import pytest
from sqlglot import exp

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.parser.lexer import tokenize, tokenize_batches
from packtrain_ssis.tsql.parser.sqlglot_adapter import get_placeholder_value, parse_statement
from packtrain_ssis.tsql.types.sql_types import SqlType


def parse_expression(text):
    return parse_statement(tokenize(f"SELECT {text}")).expressions[0]


def test_adapter_disables_type_parsing():
    """With its own `_parse_types`, sqlglot reads this column and its alias as a typed literal."""
    node = parse_expression("date 'alias'")
    assert isinstance(node, exp.Alias)
    assert isinstance(node.this, exp.Column)
    assert node.this.name == "date"


def test_adapter_leaves_function_calls_uninterpreted():
    node = parse_expression("CONVERT(VARCHAR, DATEADD(d, 1, @day))")
    assert [call.name for call in node.find_all(exp.Anonymous)] == ["CONVERT", "DATEADD"]
    placeholder_values = list(map(get_placeholder_value, node.find_all(exp.Placeholder)))
    assert placeholder_values == [SqlType("varchar", 30), "@day"]


def test_lexer_splits_at_go_outside_nested_comments():
    script = "a /* /* */\nGO\n*/ b\n go 1 -- comment\nc"
    batches = [
        [(token.text, token.line) for token in tokens] for tokens in tokenize_batches(script)
    ]
    assert batches == [[("a", 1), ("b", 3)], [("c", 5)]]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("SELECT 1\nGO 3", "'GO 3' cannot repeat a batch"),
        ("SELECT 1\n/* /* */", "the comment that starts on line 2 is never closed"),
    ],
)
def test_lexer_rejects_invalid_script(script, message):
    with pytest.raises(DatabaseError, match=message):
        list(tokenize_batches(script))
