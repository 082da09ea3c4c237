"""Optimized plans, spilled plans and unoptimized plans give the same rows, order and errors."""

import json
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packtrain_flow import runner
from packtrain_flow.execution import fusion, materialization
from packtrain_flow.steps.aggregate import aggregation

VALUES = {
    "number": (pa.int64(), [0, 1, 2, 3, -7]),
    "large": (pa.int64(), [1, -5, 2**62]),
    "text": (pa.string(), ["", "a", "A", "a ", "é", "É", "1", "12", "東京"]),
    "real": (pa.float64(), [0.0, -0.0, 0.1, 2.5, 1e16]),
    "price": (pa.decimal128(12, 2), [Decimal("0.10"), Decimal("-3.00"), Decimal("99.99")]),
    "day": (pa.date32(), [date(1, 1, 1), date(2027, 2, 28)]),
    "time": (pa.timestamp("us"), [datetime(1960, 1, 1), datetime(2027, 1, 1, 0, 0, 0, 1)]),
    "flag": (pa.bool_(), [True, False]),
}
NAMES = list(VALUES)
ROWWISE_STEPS = [
    {"derive": {"quotient": "6 / number"}},
    {"derive": {"number": "number + 1", "constant": "1"}},
    {"convert": {"parsed": {"from": "text", "type": "int"}}},
    {"filter": "number > 0"},
    {"filter": "flag"},
]


def write_rows(rng, path, row_count):
    columns = {"id": pa.array(range(row_count), pa.int64())}
    for name, (column_type, values) in VALUES.items():
        columns[name] = pa.array(rng.choices([*values, None], k=row_count), column_type)
    pq.write_table(pa.table(columns), path)


def create_sort(rng):
    keys = [name + rng.choice(["", " desc"]) for name in rng.sample(NAMES, rng.randint(1, 2))]
    return {"sort": {"by": keys, "unique": rng.random() < 0.3, "ignore_case": rng.random() < 0.3}}


def create_join(rng):
    keys = {name: name for name in rng.sample(NAMES, rng.randint(1, 2))}
    settings = {
        "with": "other",
        "keys": {"number": "price"} if rng.random() < 0.15 else keys,
        "type": rng.choice(["inner", "inner", "left", "left", "full"]),
        "columns": {"other_id": "id", "other_text": "text"},
    }
    for option in ("match_nulls", "ignore_case", "ignore_trailing_spaces"):
        settings[option] = rng.random() < 0.4
    return {"join": settings}


def create_lookup(rng):
    key_name = rng.choice(NAMES)
    columns = {"other_id": "id", "other_text": "text", rng.choice(NAMES): "number"}
    settings = {"with": "other", "keys": {key_name: key_name}, "columns": columns}
    return {"lookup": {**settings, "on_miss": "ignore"}}


def create_aggregate(rng):
    measures = [
        *(f"{function}({rng.choice(NAMES)})" for function in ("count", "min", "max", "first")),
        *(f"sum({name})" for name in ("number", "large", "price", "real")),
        "count(*)",
    ]
    columns = {f"measure{index}": text for index, text in enumerate(rng.sample(measures, 2))}
    return {"aggregate": {"by": rng.sample(NAMES, rng.choice([0, 1, 1, 2])), "columns": columns}}


def create_steps(rng, create_blocking_step):
    """Return a flow in which at most one step can fail, since two would race."""
    steps = {
        "other": {"read": {"file": "other.parquet", "batch_rows": rng.choice([2, 100])}},
        "source": {"read": {"file": "in.parquet", "batch_rows": rng.choice([7, 100])}},
    }
    rowwise_steps = rng.sample(ROWWISE_STEPS, rng.randint(0, 3))
    dispositions = ["fail" if rng.random() < 0.3 else "ignore", "redirect", "ignore"]
    rng.shuffle(dispositions)
    error_output = None
    for index, step in enumerate(rowwise_steps):
        steps[f"step{index}"] = {**step, "on_error": dispositions[index]}
        if dispositions[index] == "redirect":
            error_output = f"step{index}.errors"
    steps["blocking"] = create_blocking_step(rng)
    names = rng.sample(NAMES, rng.randint(1, 3))
    if steps["blocking"].keys() & {"join", "lookup"}:
        names += ["id", rng.choice(["other_id", "other_text"])]
    if "aggregate" not in steps["blocking"] and rng.random() < 0.8:
        steps["selected"] = {"select": names}
        if rng.random() < 0.5:
            steps["renamed"] = {"select": {"first": names[0], names[0]: names[-1]}}
    steps["save"] = {"write": {"variable": "out"}}
    if error_output:
        columns = rng.choice([{}, {"columns": ["error_line", "error_reason", "day"]}])
        steps["rejects"] = {"input": error_output, "write": {"variable": "other", **columns}}
    return steps


async def run_steps(flow, steps):
    """Return the error, or else the rows and the counts. `repr` tells 0.0 from -0.0."""
    result = await flow.project_directory.run(flow.build_package(json.dumps(steps)))
    if result.error:
        return result.error.message
    return repr(result.variables["out"]), repr(result.variables["other"]), flow.counts


@pytest.mark.parametrize(
    "create_blocking_step", [create_sort, create_join, create_lookup, create_aggregate]
)
@pytest.mark.parametrize("seed", range(10))
async def test_optimized_plan_equals_unoptimized_plan(
    flow, tmp_path, monkeypatch, create_blocking_step, seed
):
    rng = random.Random(f"{create_blocking_step.__name__}{seed}")
    write_rows(rng, tmp_path / "in.parquet", rng.choice([0, 1, 30, 30, 30, 30]))
    write_rows(rng, tmp_path / "other.parquet", rng.choice([0, 3, 12, 12]))
    steps = create_steps(rng, create_blocking_step)
    optimized = await run_steps(flow, steps)
    # As for a large input: steps spill, and fusion ends at the first large batch.
    monkeypatch.setenv("PACKTRAIN_MEMORY_BUDGET", "0")
    monkeypatch.setattr(materialization, "_UNRESERVED_BYTES", 100)
    monkeypatch.setattr(aggregation, "_PART_BYTES", 1)
    monkeypatch.setattr(aggregation, "_MAX_MERGED_BYTES", rng.choice([10, 150]))
    monkeypatch.setattr(fusion, "_MAX_FUSED_ROWS", 5)
    spilled = await run_steps(flow, steps)
    monkeypatch.setattr(runner, "optimize_flow", lambda steps: None)
    expected = await run_steps(flow, steps)
    assert optimized == expected
    assert spilled == expected
    if isinstance(expected, str):
        assert "in.parquet, row" in expected or "the sum is out of range" in expected


async def test_pruning_skips_unused_column_unless_it_is_declared(flow, tmp_path):
    invalid_text = pa.array([b"\xff", b"\xff"]).view(pa.string())
    rows = pa.table({"id": [1, 2], "amount": ["5", "x"], "unused": invalid_text})
    pq.write_table(rows, tmp_path / "in.parquet")
    errors = await flow.run("""
        source: {read: {file: in.parquet, columns: {amount: int}}, on_error: redirect}
        counted: {count: n}
        save: {input: source.errors, write: {variable: out, columns: [id, error_column]}}
    """)
    assert (errors, flow.variables["n"]) == ([("2", "amount")], 1)
