"""Components that transform or route rows."""

from datetime import date, datetime
from decimal import Decimal

import pytest

from support.pipelines import RunnablePipeline, get_dispositions


@pytest.fixture
def flow(ssis):
    return RunnablePipeline(ssis)


async def test_derived_column_expressions_read_original_input(flow):
    rows = flow.add_rows_source(["a i4", "true wstr 9"], (1, "x"), (None, "y"))
    added = {"b i4": "{a} * 10", "c wstr 20": '[UPPER]({true}) + "#1[LEN](" + @[User::tail]'}
    output = flow.add_derived_column(rows, added, {"a": "{a} + 1"})
    assert await flow.run(output, variables={"tail": "!"}) == [
        (2, "x", 10, "X#1[LEN](!"),
        (None, "y", None, "Y#1[LEN](!"),
    ]


@pytest.mark.parametrize(
    ("dispositions", "expected_rows", "rejected"),
    [
        ({"error": "ignore", "truncation": "ignore"}, [("5",), ("10",), (None,)], []),
        ({"error": "redirect", "truncation": "ignore"}, [("5",), ("10",)], [(0, -1071607767, 1)]),
        ({"error": "ignore", "truncation": "redirect"}, [("5",), (None,)], [(1, -1071607766, 1)]),
    ],
)
async def test_dispositions_distinguish_errors_from_truncations(
    flow, dispositions, expected_rows, rejected
):
    rows = flow.add_rows_source(["n i4"], (20,), (1,), (0,))
    output = flow.add_derived_column(
        rows, {"text wstr 9": "(DT_STR,2,1252)(100 / {n})"}, **dispositions
    )
    flow.add_recordset(flow.errors, variable="other")
    assert (await flow.run(output, "text"), flow.get_rows("other")) == (expected_rows, rejected)


async def test_derived_column_result_must_match_column_type(flow):
    output = flow.add_derived_column(
        flow.add_rows_source(["a wstr 2"], ("ab",)), replaced={"a": '{a} + "c"'}, error="redirect"
    )
    assert "'abc' is too long" in await flow.expect_failure(output)


async def test_derived_column_casts_guid_and_date_from_ssis_types(flow):
    guid = "0a1b2c3d-0000-0000-0000-00000000000f"
    rows = flow.add_rows_source(["g guid", "d date"], (guid, "1900-01-01"))
    output = flow.add_derived_column(
        rows, {"text wstr 38": "(DT_WSTR,38){g}", "days i4": "(DT_I4){d}"}
    )
    assert await flow.run(output, "text", "days") == [(f"{{{guid.upper()}}}", 2)]


async def test_data_conversion_truncates_decimals_and_replaces_characters(flow):
    rows = flow.add_rows_source(
        ["t wstr 9", "f r8", "d dbTimeStamp", "u wstr 9"],
        ("12.345", 2.5, "2027-01-31 10:00:00", "ő日é"),
    )
    columns = {
        "a numeric 5 2": "t",
        "b i4": "f",
        "c dbDate": "d",
        "e wstr 30": "d",
        "g str 9 1252": "u",
        "t r8": "t",
    }
    assert await flow.run(
        flow.add_data_conversion(rows, columns), "t'", "a", "b", "c", "e", "g", "t"
    ) == [("12.345", Decimal("12.34"), 2, date(2027, 1, 31), "2027-01-31 10:00:00", "o?é", 12.345)]


async def test_data_conversion_rejects_empty_text_as_number(flow):
    rows = flow.add_rows_source(["t wstr 9"], ("",), (" ",), (None,), (" 7",))
    output = flow.add_data_conversion(rows, {"n i4": "t"}, error="redirect")
    assert await flow.run(output, "n") == [(None,), (7,)]


async def test_consecutive_error_outputs_have_separate_codes(flow):
    flow.add_data_conversion(
        flow.add_rows_source(["t wstr 9"], ("1,5",), ("abc",)),
        {"n r8": "t"},
        locale=1036,
        error="redirect",
    )
    flow.add_data_conversion(flow.errors, {"short wstr 2": "t"}, truncation="redirect")
    assert await flow.run(flow.errors, "t", "ErrorCode'", "ErrorCode") == [
        ("abc", -1071607681, -1071607680)
    ]


async def test_copy_column_character_map_and_audit(flow):
    rows = flow.add_rows_source(["a wstr 9"], ("aB",))
    copied = flow.add_transform_outputs(
        flow.add("CopyMap").add_input(rows), [("b wstr 9", {"copyColumnId": rows["a"]}, {})]
    )
    mapping = flow.add("CharacterMap").add_input(
        copied, [("a", {"MapFlags": 512}, {"usageType": "readWrite"})]
    )
    mapped = flow.add_transform_outputs(
        mapping, [("c wstr 9", {"InputColumnLineageId": rows["a"], "MapFlags": 256}, {})]
    )
    items = [
        (f"item{n} {'date' if n == 4 else 'wstr 64'}", {"LineageItemSelected": n}, {})
        for n in range(9)
    ]
    [row] = await flow.run(
        flow.add("Lineage").add_input(mapped).add_output("Output", items, synchronous=True)
    )
    assert (*row[:3], row[3 + 2], row[3 + 7], type(row[3 + 4])) == (
        "AB",
        "aB",
        "ab",
        "Main",
        "Flow",
        datetime,
    )


async def test_conditional_split_routes_to_first_true_condition(flow):
    rows = flow.add_rows_source(["n i4"], (1,), (5,), (9,), (None,))
    _, large, rest = flow.add_conditional_split(
        rows, "{n} > 8", "{n} > 2", errors=["ignore", "redirect"]
    )
    flow.add_recordset(flow.errors, "n", variable="bad")
    flow.add_recordset(rest, variable="other")
    assert await flow.run(large, variables={"bad": None}) == [(5,)]
    assert (flow.get_rows("other"), flow.get_rows("bad")) == ([(1,)], [(None,)])


async def test_conditional_split_treats_null_condition_as_error(flow):
    case, _ = flow.add_conditional_split(flow.add_rows_source(["n i4"], (None,)), "{n} > 8")
    assert "the condition is NULL" in await flow.expect_failure(case)


async def test_multicast_copies_are_independent_and_union_fills_nulls(flow):
    first, second = flow.add_multicast(flow.add_rows_source(["a i4", "b wstr 9"], (1, "x")))
    changed = flow.add_derived_column(first, replaced={"a": "{a} + 1"})
    both = flow.add_union(
        ["n i4", "b wstr 9", "none dbDate"], (changed, {"n": "a", "b": "b"}), (second, {"n": "a"})
    )
    counted = (
        flow.add("RowCount", {"VariableName": "User::n"})
        .add_input(both)
        .add_output("Output", synchronous=True)
    )
    assert await flow.run(counted, variables={"n": 5}) == [(2, "x", None), (1, None, None)]
    assert flow.variables["n"] == 2


WORDS = ["b", "co-op", "A", None, "é", "a", "cook", "ä", "z", "_"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [None, "_", "a", "A", "ä", "b", "cook", "co-op", "é", "z"]),
        ({"locale": 1053}, [None, "_", "a", "A", "b", "cook", "co-op", "é", "z", "ä"]),
        (
            {"flags": {"w": 1}, "EliminateDuplicates": True},
            [None, "_", "A", "ä", "b", "cook", "co-op", "é", "z"],
        ),
    ],
)
async def test_sort_orders_text_by_locale(flow, options, expected):
    rows = flow.add_rows_source(["w wstr 9"], *((word,) for word in WORDS))
    assert await flow.run(flow.add_sort(rows, {"w": 1}, **options)) == [
        (word,) for word in expected
    ]


async def test_sort_and_merge_use_key_positions(flow):
    columns, keys = ["a i4", "b i4"], {"b": -1, "a": 2}
    first = flow.add_sort(flow.add_rows_source(columns, (2, 1), (1, 1), (3, 5)), keys)
    second = flow.add_sort(flow.add_rows_source(columns, (0, 3)), keys)
    merged = flow.add_union(
        columns,
        (first, {"a": "a", "b": "b"}),
        (second, {"a": "a", "b": "b"}),
        kind="Merge",
        keys=keys,
    )
    assert await flow.run(merged) == [(3, 5), (0, 3), (1, 1), (2, 1)]


INNER = [(None, "l0", None, "r0"), (2, "l2", 2, "r2"), (2, "l2", 2, "r2b")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"JoinType": 2}, INNER),
        ({"JoinType": 2, "TreatNullsAsEqual": False}, INNER[1:]),
        ({"JoinType": 1}, [INNER[0], (3, "l3", None, None), *INNER[1:]]),
        ({"JoinType": 0}, [INNER[0], (3, "l3", None, None), *INNER[1:], (None, None, 1, "r1")]),
    ],
)
async def test_merge_join(flow, settings, expected):
    columns = ["k i4", "v wstr 9"]
    left = flow.add_sort(
        flow.add_rows_source(columns, (None, "l0"), (2, "l2"), (3, "l3")), {"k": 1}
    )
    right = flow.add_sort(
        flow.add_rows_source(columns, (None, "r0"), (1, "r1"), (2, "r2"), (2, "r2b")), {"k": 1}
    )
    join, both = (
        flow.add("MergeJoin", {"NumKeyColumns": 1, **settings}),
        [("k", {}, {}), ("v", {}, {})],
    )
    picked = [
        (
            f"{name}{side} {kind}",
            {"InputColumnID": f"#{{{join.id}.Inputs[{side}].Columns[{name}]}}"},
            {},
        )
        for side in (0, 1)
        for name, kind in (spec.split(maxsplit=1) for spec in columns)
    ]
    rows = await flow.run(
        join.add_input(left, both).add_input(right, both).add_output("Output", picked)
    )
    assert rows == sorted(expected, key=lambda row: row[0] or row[2] or 0)


async def test_aggregate_has_several_outputs(flow):
    rows = flow.add_rows_source(
        ["g wstr 9", "n numeric 5 2"], ("a", 1), ("A", 1), ("a", 2.5), ("a", None), (None, 4)
    )
    aggregate = flow.add("Aggregate", {"KeyScale": 0}).add_input(rows)

    def build_measure(spec, kind, column="n", flags=0):
        source = rows[column] if column else "#0"
        return (
            spec,
            {
                "AggregationColumnId": source,
                "AggregationType": kind,
                "AggregationComparisonFlags": flags,
            },
            {},
        )

    measures = [
        build_measure("g ui8", 1),
        build_measure("all ui8", 2, None),
        build_measure("kinds ui8", 3),
        build_measure("n numeric 5 2", 4),
    ]
    measures += [
        build_measure("mean numeric 5 1", 5),
        build_measure("least numeric 5 2", 6),
        build_measure("group wstr 9", 0, "g", flags=1),
    ]
    flow.add_recordset(
        aggregate.add_output("Total", [build_measure("most numeric 5 2", 7)]), variable="other"
    )
    aggregate.add_output("Unused", [build_measure("most numeric 5 2", 7)])
    assert await flow.run(aggregate.add_output("Groups", measures)) == [
        (1, 1, 1, 4, 4, 4, None),
        (3, 4, 2, 4.5, 1.5, 1, "a"),
    ]
    assert flow.get_rows("other") == [(4,)]


def add_pivot(flow, *rows, error="fail", **settings):
    source = flow.add_rows_source(
        ["set wstr 9", "note wstr 9", "year i4", "qty i4", "price i4"], *rows
    )
    usages = [
        (name, {"PivotUsage": usage}, {})
        for name, usage in zip(source.lineages, (1, 0, 2, 3, 3), strict=True)
    ]
    columns = [
        ("set wstr 9", "set", ""),
        ("note wstr 9", "note", ""),
        ("q1 i4", "qty", 1),
        ("q2 i4", "qty", 2),
        ("p1 i4", "price", 1),
    ]
    component = flow.add("Pivot", settings).add_input(source, usages, **get_dispositions(error))
    output = component.add_output(
        "Output",
        [
            (spec, {"SourceColumn": source[name], "PivotKeyValue": key}, {})
            for spec, name, key in columns
        ],
    )
    flow.errors = component.add_error_output()
    return output


async def test_pivot_emits_row_when_set_key_changes(flow):
    rows = [
        ("a", "x", 1, 10, 7),
        ("a", "y", 2, 20, 8),
        ("a", "y", 2, 21, 8),
        ("b", "z", 3, 1, 1),
        ("b", "z", 4, 1, 1),
        ("a", "w", 2, 30, 9),
    ]
    wide = add_pivot(flow, *rows, error="redirect", PassThroughUnmatchedPivotKeys=True)
    flow.add_recordset(flow.errors, "qty", variable="other")
    assert await flow.run(wide) == [
        ("a", "x", 10, 20, 7),
        ("b", "z", None, None, None),
        ("a", "w", None, 30, None),
    ]
    assert flow.get_rows("other") == [(21,)]


async def test_pivot_fails_on_unknown_key(flow):
    assert "year = 3 is not among" in await flow.expect_failure(
        add_pivot(flow, ("a", "x", 3, 1, 1))
    )


async def test_unpivot(flow):
    source = flow.add_rows_source(
        ["id i4", "q1 i4", "q2 i4", "p1 i4"],
        (1, 10, None, 7),
        (2, None, 20, None),
        (3, None, None, None),
    )
    component = flow.add("UnPivot")
    destinations = {"id": ("key", ""), "q1": ("qty", 1), "q2": ("qty", 2), "p1": ("price", 1)}
    component.add_input(
        source,
        [
            (name, {"DestinationColumn": component.get_lineage_id(to), "PivotKeyValue": key}, {})
            for name, (to, key) in destinations.items()
        ],
    )
    columns = [
        (f"{name} i4", {"PivotKey": name == "year"}, {}) for name in ("key", "year", "qty", "price")
    ]
    assert await flow.run(component.add_output("Output", columns)) == [
        (1, 1, 10, 7),
        (2, 2, 20, None),
        (3, None, None, None),
    ]


REPLACEMENTS = """
def source(batch=None, *, ctx):
    yield [{"n": 1}, {"n": 2}]
    yield {"n": [ctx.variables["n"]]}

def direct(batch):
    numbers = batch["n"].to_pylist()
    return {"n": [n * 2 for n in numbers], "tag": ["x"] * len(batch), "output": [{1: "Odd", 3: "Odd"}.get(n) for n in numbers]}

def total(batch):
    return [{"sum": sum(batch["n"].to_pylist())}]

def keep(batch, ctx):
    ctx.variables["n"] = batch["sum"][0].as_py()
"""


async def test_script_component_replacement_runs_in_each_role(flow, ssis):
    def add_script(name):
        settings = {
            "UserComponentTypeName": "Microsoft.ScriptComponentHost",
            "ReadWriteVariables": "User::n",
            "SourceCode": "...",
        }
        return flow.add("ManagedComponentHost", settings, name=name)

    rows = add_script("source").add_output("Output", [("n i4", {}, {})])
    router = add_script("direct").add_input(rows, [("n", {}, {"usageType": "readWrite"})])
    odd = router.add_output("Odd", [("tag wstr 9", {}, {})], synchronous=True, exclusionGroup=1)
    router.add_output("Unused", synchronous=True, exclusionGroup=1)
    add_script("keep").add_input(
        add_script("total").add_input(odd).add_output("Output", [("sum i4", {}, {})])
    )
    assert len(await flow.find_blockers()) == 4
    ssis.write("scripts.py", REPLACEMENTS)
    ssis.write(
        "scripts.yaml",
        "".join(
            f"Main/Flow/{name}: scripts:{name}\n" for name in ("source", "direct", "total", "keep")
        ),
    )
    await flow.run(variables={"n": 3})
    assert flow.variables["n"] == 8
