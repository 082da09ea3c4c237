"""Round trips, conservation of rows, and independence of the block size."""

import csv
import io
import json
from contextlib import closing
from datetime import datetime

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packtrain.errors import TaskError
from packtrain.expressions import parse_type
from packtrain_flow.files import (
    ReadFile,
    WriteFile,
    open_reader,
    prepare_writer,
    text_file,
    to_arrow_type,
)

SPECIAL_TEXT = st.lists(
    st.sampled_from([*',;|\t"\r\n \\=<&é😀a0\x01\ufeff', "_x0041_", "\r\n"]), max_size=6
).map("".join)
VALUES = {
    "string": SPECIAL_TEXT | st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=5),
    "int": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(allow_nan=False, allow_infinity=False),
    "decimal": st.decimals(-(10**19), 10**19, places=18),
    "decimal(9,3)": st.decimals(-999_999, 999_999, places=3),
    "bool": st.booleans(),
    "date": st.dates(),
    "datetime": st.datetimes()
    | st.datetimes(datetime(1899, 1, 1), datetime(2100, 1, 1)).map(
        lambda t: t.replace(microsecond=0)
    ),
    "time": st.times() | st.times().map(lambda t: t.replace(microsecond=0)),
    "bytes": st.binary(min_size=1, max_size=4),
}
SIZES = st.integers(1, 60)


@pytest.fixture
def read(monkeypatch):
    """Return a function that gives the valid and rejected rows with their lines, or the error."""

    def read(path, block=1 << 20, batch=None, **keys):
        monkeypatch.setattr(text_file, "FIRST_BLOCK_SIZE", block)
        monkeypatch.setattr(text_file, "BLOCK_SIZE", block)
        valid_rows, rejected_rows = [], []
        try:
            for chunk in open_reader(path, ReadFile(**keys)).read_chunks(batch):
                assert len(chunk.rows) <= (batch or len(chunk.rows))
                valid_rows += zip(chunk.lines.to_pylist(), chunk.rows.to_pylist(), strict=True)
                if rejects := chunk.rejects:
                    rejected_rows += zip(
                        rejects.lines.to_pylist(), rejects.reasons.to_pylist(), strict=True
                    )
        except TaskError as error:
            return str(error), None
        return valid_rows, rejected_rows

    return read


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("a.csv", {}),
        ("a.csv", {"delimiter": ";", "decimal_mark": ",", "encoding": "utf-16"}),
        ("a.csv", {"delimiter": "||", "decimal_mark": "."}),
        ("a.jsonl", {}),
        ("a.parquet", {}),
        ("a.xlsx", {"decimal_mark": "."}),
    ],
)
@settings(max_examples=30)
@given(
    st.lists(st.fixed_dictionaries({t: st.none() | v for t, v in VALUES.items()}), max_size=6),
    SIZES,
)
def test_written_rows_round_trip(tmp_path, read, file, keys, rows, block):
    columns = {"row": "int"} | {name: name for name in VALUES}
    rows = [{"row": number, **row} for number, row in enumerate(rows)]
    schema = pa.schema((name, to_arrow_type(parse_type(type_))) for name, type_ in columns.items())
    with closing(prepare_writer(tmp_path / file, schema, WriteFile(**keys))) as writer:
        writer.open(tmp_path / file)
        writer.write(pa.RecordBatch.from_pylist(rows, schema))
        writer.finish()
    valid_rows, rejected_rows = read(tmp_path / file, block * 10, columns=columns, **keys)
    assert rejected_rows == [], valid_rows
    assert [row for _, row in valid_rows] == rows


@settings(max_examples=80)
@example(rows=[("1", ["", "", ""]), ("1", ["", "", "x"])], end="\n", block=1, batch=1)
@given(
    st.lists(
        st.tuples(st.sampled_from(["1", " 2", "x", "1.5"]), st.lists(SPECIAL_TEXT, max_size=3)),
        max_size=12,
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    SIZES,
    st.integers(1, 4),
)
def test_rows_are_accepted_or_rejected_with_their_line_numbers(
    tmp_path, read, rows, end, block, batch
):
    content = f"n,a,b{end}"
    accepted = []
    rejected = []
    # A blank trailing field is ignored if every row has one, and the first row's is blank.
    has_trailing_delimiter = {len(others) for _, others in rows} == {3} and not rows[0][1][
        2
    ].strip()
    for number, others in rows:
        is_last_ignored = has_trailing_delimiter and not others[2].strip()
        values = others[:2] if is_last_ignored else others
        line = 1 + (len(content.encode().splitlines()) if end == "\r" else content.count("\n"))
        if number in ("1", " 2") and len(values) == 2:
            accepted.append((line, {"n": int(number), "a": values[0], "b": values[1]}))
        else:
            rejected.append(line)
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator=end).writerow(
            [number, *others]
        )
        content += text.getvalue()
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    valid_rows, rejected_rows = read(path, block, batch, columns={"n": "int"})
    assert (valid_rows, [line for line, _ in rejected_rows]) == (accepted, rejected)


@settings(max_examples=200)
@given(st.text(',,,"""\n\n\r a1', max_size=40), SIZES)
def test_delimited_result_is_independent_of_block_size(tmp_path, read, body, block):
    (path := tmp_path / "a.csv").write_bytes(f"a,b\n{body}".encode())
    keys = {"delimiter": ",", "skip_rows": 0}
    assert read(path, block, 2, **keys) == read(path, **keys)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["1.234", "1,234", "7", "x", "", "2,5"]),
            st.sampled_from(["01/02/2024", "13/02/2024", "2024-03-04", "x", ""]),
        ),
        max_size=8,
    ),
    SIZES,
)
def test_inference_is_independent_of_block_size(tmp_path, read, rows, block):
    (path := tmp_path / "a.csv").write_text("".join(f"{n};{d}\n" for n, d in [("n", "d"), *rows]))
    columns = {"n": "decimal", "d": "date"}
    small_block_result, single_block_result = (
        read(path, block, columns=columns),
        read(path, columns=columns),
    )
    assert (
        small_block_result == single_block_result
        or small_block_result[1] is single_block_result[1] is None
    )


@settings(max_examples=60)
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from("npfs"),
            st.sampled_from([1, 2**63, 1.5, 1e15, 0.1 + 0.2, "3", None, True]),
        ),
        max_size=6,
    ),
    SIZES,
)
def test_json_result_is_independent_of_block_size(tmp_path, read, records, block):
    records = [{"n": 1, "p": 1.5, "f": 1.5, "s": "x"}, *records]
    (path := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(item)}\n" for item in records))
    columns = {"n": "int", "p": "decimal", "f": "float"}
    assert read(path, block, columns=columns) == read(path, columns=columns)
