"""The Arrow and SQL evaluators must give what the Python evaluator gives, errors included."""

import random
import sys
from datetime import datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from packtrain.errors import ExpressionError
from packtrain.expressions import Expr, compile_sql, parse_type
from packtrain_flow.execution.flow_resources import FlowResources
from packtrain_flow.expressions import evaluator as evaluator_module
from packtrain_flow.expressions.arrow_compiler import compile_arrow
from packtrain_flow.expressions.evaluator import BatchEvaluator, bind_formula
from packtrain_flow.files import to_arrow_type

TEXTS = [
    *("", " ", "a", "A", "b", "ab", " a b ", "a,b;;c", "_", "é", "Straße", "İ", "😀x", "e\u0301"),
    *("0", "1", "-0", "007", "1.5", "-2.675", "1e3", "1e999", "0x10", " 12", "1.", "+1", "1_0"),
    *("true", "FALSE", "t", "nan", "99999999999999999999", "0.123456789012", "a\0b", "\u00a0a\t"),
    *("2024-02-29", "2023-02-29", "24-02-03", "2024-02-03 24:00:00", "2/3/2024", "13/1/2024"),
    *("2024-02-03 04:05:06.789", "2024-02-03T04:05:06", "2024-02-03 04:05:06 +02:00", "04:05:06"),
]
TIMESTAMPS = [
    *(datetime.min, datetime.max, datetime(2024, 2, 29), datetime(2023, 12, 31, 23, 59, 59, 999)),
    *(datetime(1969, 12, 31, 1, 2, 3, 456789), datetime(987, 1, 31, 12), datetime(2000, 1, 2)),
]
FLOATS = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 2.675, 0.1, 1e-5, 1e15, 1e16, 2.0**63, 1e30, 123456.789]


def sample_integers(type_name):
    span = parse_type(type_name).range
    return [n for n in (0, 1, 2, 3, 7, -1, -7, 100, span[0], span[-1]) if n in span]


def sample_decimals(integer_digits, scale):
    maximum = Decimal(f"{'9' * integer_digits}.{'9' * scale}")
    typical_values = map(
        Decimal, ("0", "0.5", "1.5", "2.5", "-0.5", "-3.5", "0.05", "7.25", "-1.99", "123")
    )
    return [
        maximum,
        maximum.copy_negate(),
        Decimal(f"1e-{scale}"),
        *(value for value in typical_values if abs(value) < maximum),
    ]


COLUMNS = {
    **{
        name: (f"DT_{name}", sample_integers(f"DT_{name}"))
        for name in ("I1", "I4", "I8", "UI1", "UI8")
    },
    "money": ("decimal(12,2)", sample_decimals(10, 2)),
    "part": ("decimal(4,4)", sample_decimals(0, 4)),
    "wide": ("decimal(38,18)", sample_decimals(20, 18)),
    "real": ("float", [*FLOATS, 1e308, float("inf"), float("nan")]),
    "single": ("DT_R4", FLOATS),
    "s": ("string", TEXTS),
    "t": ("string", TEXTS),
    "flag": ("bool", [True, False]),
    "day": ("date", [timestamp.date() for timestamp in TIMESTAMPS]),
    "moment": ("datetime", TIMESTAMPS),
    "clock": ("time", [time(), time(23, 59, 59, 999999)]),
}
PARTS = ["yy", "q", "m", "dy", "d", "wk", "dw", "hh", "mi", "s", "ms"]
# A capital letter in a template is a placeholder for an expression of that category.
LEAVES = {
    "I": ["I1", "I4", "I4", "I8", "UI1", "UI8", "0", "1", "2", "-1", "3L", "NULL(DT_I4)"],
    "N": ["money", "money", "part", "wide", "real", "single", "1.21", "0.5", "2e0", "I4"],
    "S": ["s", "s", "t", '"a"', '""', '",;"', "NULL(DT_WSTR,5)"],
    "B": ["flag", "TRUE", "FALSE", "NULL(DT_BOOL)"],
    "D": ["day", "moment", '(DT_DBTIMESTAMP)"2024-01-31 10:00:00"'],
}
TEMPLATES = {
    "I": [
        *(f"({{I}} {symbol} {{I}})" for symbol in "+-*/%&|^"),
        *(f"(DT_{to})({{{of}}})" for to in ("I2", "I8", "UI4", "UI8") for of in "INSB"),
        *("~{I}", "-({I})", "ABS({I})", "ROUND({I}, 1)", "SIGN({N})", "LEN({S})", "CODEPOINT({S})"),
        *("FINDSTRING({S}, {S}, {I})", "FINDSTRING({S}, {S}, 1)", "TOKENCOUNT({S}, {S})"),
        *('FINDSTRING({S}, "b", 1)', 'FINDSTRING({S}, "b", 2)'),
        *('DATEPART("{P}", {D})', 'DATEDIFF("{P}", {D}, {D})') * 3,
    ],
    "N": [
        *(f"({{N}} {symbol} {{{other}}})" for symbol in "+-*/" for other in "NI"),
        *(
            f"(DT_{to})({{{of}}})"
            for to in ("R4", "R8", "CY", "NUMERIC,6,1", "NUMERIC,30,0", "DECIMAL,8")
            for of in "INSB"
        ),
        *(f"{name}({{N}})" for name in ("-", "ABS", "CEILING", "FLOOR", "SQUARE", "SQRT")),
        *("EXP({N})", "LN({N})", "LOG({N})", "POWER({N}, {N})", "({I} / {N})"),
        *("ROUND({N}, 0)", "ROUND({N}, 2)", "ROUND({N}, {I})"),
    ],
    "S": [
        *(f"{name}({{S}})" for name in ("UPPER", "LOWER", "TRIM", "LTRIM", "RTRIM", "REVERSE")),
        *(f"(DT_WSTR,{size})({{{of}}})" for size in (3, 60) for of in "INSBD"),
        *("(DT_STR,9,1252)({S})", "({S} + {S})", "HEX({I})", "LEFT({S}, {I})", "RIGHT({S}, {I})"),
        *("SUBSTRING({S}, {I}, {I})", "REPLACE({S}, {S}, {S})", "TOKEN({S}, {S}, {I})"),
        *("LEFT({S}, 2)", "RIGHT({S}, 2)", "RIGHT({S}, 0)", "SUBSTRING({S}, 2, 3)"),
        *(
            'REPLACE({S}, "a", "é")',
            'REPLACE({S}, "", "x")',
            "REPLICATE({S}, {I} % 9)",
            "(DT_WSTR,20)(DT_DBTIME)({D})",
        ),
    ],
    "B": [
        *(f"({{{of}}} {symbol} {{{of}}})" for symbol in ("==", "<", ">=") for of in "INSD"),
        *(f"ISNULL({{{of}}})" for of in "INS"),
        *("({B} && {B})", "({B} || {B})") * 3,
        *("!{B}", "({B} != {B})", "(DT_BOOL)({S})", "(DT_BOOL)({N})", "({N} > {I})"),
        *("((DT_DBTIME2,3)({D}) < clock)", "((DT_DBTIME)({S}) == clock)"),
    ],
    "D": [
        *('DATEADD("{P}", {I}, {D})',) * 4,
        *(
            f"(DT_{to})({{{of}}})"
            for to in ("DBDATE", "DATE", "DBTIMESTAMP", "DBTIMESTAMP2,2", "FILETIME")
            for of in "SD"
        ),
        "(DT_DATE)({N})",
    ],
}


class ExpressionGenerator:
    def __init__(self, rng, depth):
        self.rng = rng
        self.depth = depth

    def __getitem__(self, category):
        if category == "P":
            return self.rng.choice(PARTS)
        if self.depth <= 0:
            return self.rng.choice(LEAVES[category])
        common = [
            f"({{B}} ? {{{category}}} : {{{category}}})",
            f"REPLACENULL({{{category}}}, {{{category}}})",
        ]
        inner = ExpressionGenerator(self.rng, self.rng.randrange(self.depth))
        return self.rng.choice(TEMPLATES[category] + common).format_map(inner)


def generate_rows(rng, count):
    return pa.record_batch(
        {
            name: pa.array(rng.choices([*values, None], k=count), to_arrow_type(parse_type(type_)))
            for name, (type_, values) in COLUMNS.items()
        }
    )


@pytest.fixture(scope="module")
def resources():
    resources = FlowResources(None)
    yield resources
    resources.release()


@pytest.fixture
def python_evaluator(resources):
    return BatchEvaluator(resources, python_row_limit=sys.maxsize)


@pytest.fixture
def calculators(resources, python_evaluator, monkeypatch):
    """Return an evaluator that uses SQL for any row count, and one that uses only Python."""
    monkeypatch.setattr(evaluator_module, "compile_arrow", lambda tree: None)
    return BatchEvaluator(resources, python_row_limit=0), python_evaluator


def evaluate_rows(calculator, formula, rows):
    values, reasons = calculator.evaluate(formula, rows)
    reasons = reasons.to_pylist() if reasons else [None] * len(rows)
    return list(zip(map(repr, values.to_pylist()), reasons, strict=True))


def assert_same_results(calculators, text, rows):
    formula = bind_formula(Expr(text), rows.schema, None)
    sql_results, python_results = (
        evaluate_rows(calculator, formula, rows) for calculator in calculators
    )
    for index, (sql_result, python_result) in enumerate(
        zip(sql_results, python_results, strict=True)
    ):
        assert sql_result == python_result, (
            text,
            rows.select(formula.columns).take([index]).to_pylist(),
        )


def generate_expressions(rng, schema, count):
    while count:
        text = ExpressionGenerator(rng, rng.choice([1, 1, 2, 3, 4]))[rng.choice("INNSSBD")]
        try:
            bind_formula(Expr(text), schema, None)
        except ExpressionError:  # such as DT_UI8 with a signed integer
            continue
        yield text
        count -= 1


def is_accepted_by_arrow(formula, rows):
    evaluate = compile_arrow(formula.tree)
    if evaluate is None:
        return False
    try:
        evaluate({index: rows[name] for index, name in enumerate(formula.columns)})
    except pa.ArrowException:
        return False
    return True


@pytest.mark.parametrize("seed", range(6))
def test_sql_matches_python_for_random_expressions(calculators, seed):
    rng = random.Random(seed)
    rows = generate_rows(rng, 40)
    for text in generate_expressions(rng, rows.schema, 100):
        assert_same_results(calculators, text, rows)


@pytest.mark.parametrize("seed", range(3))
def test_arrow_matches_python_for_random_expressions(resources, python_evaluator, seed):
    rng = random.Random(seed)
    rows = generate_rows(rng, 12)
    calculators = BatchEvaluator(resources, python_row_limit=0), python_evaluator
    accepted_count = 0
    for text in generate_expressions(rng, rows.schema, 250):
        formula = bind_formula(Expr(text), rows.schema, None)
        # One unsupported row would send the entire batch to DuckDB.
        is_accepted = [is_accepted_by_arrow(formula, rows[i : i + 1]) for i in range(len(rows))]
        assert_same_results(calculators, text, rows.filter(pa.array(is_accepted)))
        accepted_count += sum(is_accepted)
    assert accepted_count > 1000


@pytest.mark.parametrize(
    "text",
    [
        *("ROUND(wide, 2)", "ROUND(wide, 0)", "FLOOR(wide)", "CEILING(wide)", "(DT_UI8)ABS(wide)"),
        *("(DT_NUMERIC,30,4)wide", "wide / 7", "wide / 100000000000000L", "wide * 0.000000000001"),
    ],
)
def test_decimals_near_powers_of_two_are_divided_exactly(resources, python_evaluator, text):
    values = [
        Decimal(f"{sign}{2**exponent - offset}{fraction}")
        for exponent in (32, 48, 63, 64)
        for offset in (2, 3)
        for sign in "+-"
        for fraction in ("", ".999999999999999999", ".000000000000000001", ".9999999999999999")
    ]
    rows = pa.record_batch({"wide": pa.array(values, pa.decimal128(38, 18))})
    assert_same_results((BatchEvaluator(resources, 0), python_evaluator), text, rows)


@pytest.mark.parametrize("function", ["UPPER", "LOWER"])
def test_arrow_case_conversion_matches_python_for_its_letters(
    resources, python_evaluator, function
):
    ranges = [(0, 0x12F), (0x132, 0x17F), (0x400, 0x4FF), (0x2000, 0x20CF), (0x3000, 0x9FFF)]
    rows = pa.record_batch(
        {"s": [chr(n) for first, last in ranges for n in range(first, last + 1)]}
    )
    text = f"{function}(s)"
    assert is_accepted_by_arrow(bind_formula(Expr(text), rows.schema, None), rows)
    assert_same_results((BatchEvaluator(resources, 0), python_evaluator), text, rows)


@pytest.mark.parametrize(
    "text",
    [
        "I4 * money - I8 / 3 + I8 % 2",
        "ROUND(money * I8 / 1.21, 2) + (DT_I4)money + (DT_R8)money",
        "wide * I4 + wide / 3",
        "ROUND(real * 1.21, 2) + (DT_NUMERIC,10,2)real",
        "I4 == 0 ? NULL(DT_I8) : I8 / I4",
        "I4 != 0 && money / I4 > 1 || !flag",
        'ISNULL(t) || t == "" ? -1 : (DT_I4)t',
        'REPLACENULL(UPPER(TRIM(s)), "none") + "-" + (DT_WSTR,20)money + (DT_STR,9,1252)I4',
        'LEN(s) + FINDSTRING(t, "2", 1) > 3 ? LEFT(s, 2) : REPLACE(SUBSTRING(s, 2, 4), "r", "")',
        'YEAR(day) * 100 + MONTH(day) + DATEDIFF("d", day, DATEADD("hh", I4, moment))',
        'day >= (DT_DBDATE)"2024-01-01"',
    ],
)
def test_common_expressions_need_only_arrow(resources, python_evaluator, text):
    values = {
        "I4": [3, 0, None],
        "I8": [10, -7, 1],
        "money": [Decimal("7.25"), Decimal("-0.05"), None],
        "wide": [Decimal("7000.25"), None, Decimal(0)],
        "real": [2.675, 0.0, None],
        "s": [" Straße ", "Київ", None],
        "t": ["12", "", None],
        "flag": [True, None, False],
        "day": [TIMESTAMPS[2].date(), TIMESTAMPS[4].date(), None],
        "moment": TIMESTAMPS[2:5],
    }
    schema = generate_rows(random.Random(0), 0).select(list(values)).schema
    rows = pa.record_batch(values, schema=schema)
    assert is_accepted_by_arrow(bind_formula(Expr(text), schema, None), rows)
    assert_same_results((BatchEvaluator(resources, 0), python_evaluator), text, rows)


@pytest.mark.parametrize("function", ["UPPER", "LOWER"])
def test_sql_case_conversion_matches_python_for_every_letter(calculators, function):
    letters = [chr(code) for code in range(1, 0x1F000) if not 0xD800 <= code <= 0xDFFF]
    cased = [letter for letter in letters if ord(letter) < 0x600 or letter.swapcase() != letter]
    assert_same_results(calculators, f"{function}(s)", pa.record_batch({"s": cased}))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(DT_NUMERIC,12,2)s * I4 / 3", "12.345"),
        ("ROUND((DT_R8)s / 7, 2)", "1e3"),
        ("(DT_NUMERIC,10,2)((DT_R8)s * 1.21)", "19.99"),
        ("ROUND(money / 1.21, 2) + (DT_I4)money + (DT_R8)money", ""),
        ("wide * I4 + wide / 3", ""),
        ("(DT_CY)s", "1.5"),
        ("YEAR((DT_DBDATE)s) * 100 + MONTH((DT_DBTIMESTAMP)s)", "2024-02-29"),
        ('DATEDIFF("d", (DT_DBDATE)s, GETDATE())', "2/3/2024"),
        ("UPPER(TRIM(s)) + LOWER(s)", " Straße Ærø Ελλάς Київ 東京 "),
        ('TOKEN(s, ",", 2) + (DT_WSTR,30)money + (DT_WSTR,30)moment + (DT_WSTR,9)flag', "a,b"),
        ('ISNULL(s) || s == "" ? NULL(DT_I4) : (DT_I4)s', ""),
        (" && ".join(f"I4 != {n}" for n in range(10, 30)), ""),
        ("".join(f's == "{n}" ? {n} : ' for n in range(25)) + "0", "24"),
    ],
)
def test_common_expressions_compile_without_python_fallback(calculators, text, value):
    typical_values = {"s": [value], "I4": [3], "flag": [True], "moment": [datetime(2024, 1, 2)]}
    typical_values["money"] = pa.array([Decimal("7.25")], pa.decimal128(12, 2))
    typical_values["wide"] = pa.array([Decimal("7000.25")], pa.decimal128(38, 18))
    rows = pa.record_batch(typical_values)
    formula = bind_formula(Expr(text), rows.schema, None)
    database = FlowResources(None)
    try:
        duckdb = database.open_expression_connection()
        duckdb.register("rows", rows)
        relation = duckdb.sql(f"SELECT {compile_sql(formula.tree, formula.columns)} FROM rows")
        assert relation.fetchall()[0][0] == calculators[1].evaluate(formula, rows).values[0].as_py()
    finally:
        database.release()
