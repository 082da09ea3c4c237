import json
from decimal import Decimal

import pytest

FILE = "in.jsonl"


async def test_undeclared_values_are_text_as_written(files):
    content = (
        '{"a": 1.50, "b": 123456789012345678901234567890, "c": true, "d": {"x": [1.0, null]}}\n'
    )
    expected = ("1.50", "123456789012345678901234567890", "true", '{"x":[1.0,null]}')
    assert await files.read_tuples(content, FILE) == [expected]


@pytest.mark.parametrize("number", ["0.1", "12345678901234567.89", "0.123456789012345678", "1e-7"])
async def test_decimals_are_exact(files, number):
    content = f'{{"p": 1.5}}\n{{"p": {number}}}\n'
    assert (await files.read_tuples(content, FILE, columns={"p": "decimal"}))[1] == (
        Decimal(number),
    )


async def test_keys_may_differ_in_order_case_and_presence(files):
    content = '{"id": 9007199254740993, "s": ""}\r\n\n{"S": null, "ID": "2"}\n{}\n{"t": "x"}'
    rows = await files.read_tuples(content, FILE, columns={"id": "int"})
    assert rows == [(9007199254740993, "", None), (2, None, None), (None,) * 3, (None, None, "x")]


async def test_decimal_mark_applies_only_to_strings(files):
    content = '{"p": 1.234}\n{"p": "1.234"}\n{"p": "2,5"}\n'
    assert await files.read_tuples(content, FILE, columns={"p": "float"}) == [
        (1.234,),
        (1234,),
        (2.5,),
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"id": 1.5}', "line 2, column id: '1.5' is not a whole number"),
        ('{"id": 99999999999999999999}', "does not fit in int"),
        ('{"id": true}', "'true' is not a valid int"),
        ('{"id": 2', "line 2: this is not JSON"),
        ('{"id": 2} {"id": 3}', "line 2: this is not JSON"),
        ("null", "line 2: expected a JSON object"),
        ('{"id": 2, "id": 3}', "the same key twice"),
        ('{"id": 2, "ID": 3}', "name the same column"),
        ('{"s": "\\udc00"}', "an unpaired surrogate"),
        ('{"s": "\\u0000"}', "NUL"),
        pytest.param('{"s": ' + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
async def test_invalid_line_error_reports_line_number(files, line, expected):
    content = f'{{"id": 1, "s": "x"}}\n{line}\n'
    assert expected in await files.expect_read_error(content, FILE, columns={"id": "int"})


async def test_key_after_sample_is_not_dropped(files):
    content = '{"a": 1}\n' * 1000 + '{"a": 2, "b": 3}\n'
    assert "line 1001: the key 'b' is not in the first 1,000" in await files.expect_read_error(
        content, FILE
    )
    assert (await files.read_tuples(content, FILE, columns={"b": "int"}))[-1] == ("2", 3)
    assert (await files.read_tuples(content, FILE, long_rows="cut"))[-1] == ("2",)


@pytest.mark.parametrize("lines", [1, 1001])
async def test_declared_key_missing_from_all_lines_is_an_error(files, lines):
    content, columns = '{"price": 1}\n' * lines, {"prize": "int"}
    assert "did you mean 'price'" in await files.expect_read_error(content, FILE, columns=columns)
    assert (await files.read_tuples(content, FILE, columns=columns, short_rows="pad"))[0] == (
        "1",
        None,
    )


async def test_json_array_is_rejected(files):
    assert "one JSON object on each line" in await files.expect_read_error(
        '[\n{"a": 1}\n]\n', "in.json"
    )


async def test_written_lines_are_json_with_exact_numbers(files):
    columns = {"p": "decimal", "d": "date", "b": "bool"}
    content = 's,p,d,b\n"a""\\\n\té",12345678901234567.89,2024-01-31,true\n"",,,\n'
    lines = (await files.write(content, "out.jsonl", columns)).splitlines()
    assert [json.loads(line, parse_float=Decimal) for line in lines] == [
        {"s": 'a"\\\n\té', "p": Decimal("12345678901234567.89"), "d": "2024-01-31", "b": True},
        {"s": "", "p": None, "d": None, "b": None},
    ]
