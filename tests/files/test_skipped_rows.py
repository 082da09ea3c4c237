import json

import openpyxl
import pytest

from packtrain.events import Progress

NULL_ROWS_CSV = "a,b\n,\n1,x\n,\n3,z\n,\n,\n"
BLANK = (None, None)
NULL_ROWS = [BLANK, ("1", "x"), BLANK, ("3", "z"), BLANK, BLANK]
WIDTHS = {"a": 3, "b": 3}
FIXED_COLUMNS = {name: {"width": width} for name, width in WIDTHS.items()}


@pytest.mark.parametrize("file", ["out.csv", "out.tsv", "out.jsonl", "out.xlsx", "out.parquet"])
async def test_null_rows_round_trip(files, file):
    await files.write(NULL_ROWS_CSV, file)
    assert await files.read_tuples(None, file) == NULL_ROWS


@pytest.mark.parametrize("file", ["out.csv", "out.xlsx"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (NULL_ROWS_CSV, NULL_ROWS),
        ("a,b\n,\n", [BLANK]),
        ("a\n1\n\n2\n\n", [("1",), (None,), ("2",), (None,)]),
    ],
)
async def test_null_rows_survive_an_append(files, file, content, expected):
    for _ in range(2):
        await files.write(content, file, mode="append")
    assert await files.read_tuples(None, file) == expected * 2


@pytest.mark.parametrize(("settings", "warning_count"), [({}, 1), ({"blank_rows": "keep"}, 0)])
async def test_inferred_null_rows_warn_once(files, settings, warning_count):
    assert await files.read_tuples(NULL_ROWS_CSV, **settings) == NULL_ROWS
    warnings = [
        message for message in files.project_directory.log if "line 2: a row with no" in message
    ]
    assert len(warnings) == warning_count


async def test_null_rows_round_trip_in_fixed_width(files):
    await files.write(NULL_ROWS_CSV, "out.txt", widths=WIDTHS)
    assert await files.read_tuples(None, "out.txt", columns=FIXED_COLUMNS) == NULL_ROWS


@pytest.mark.parametrize("content", [NULL_ROWS_CSV, "a,b\n,\n1,x\n", "a,b\n,\n"])
@pytest.mark.parametrize(
    ("file", "write_settings", "read_settings"),
    [("out.csv", {}, {}), ("out.txt", {"widths": WIDTHS}, {"columns": FIXED_COLUMNS})],
)
async def test_null_rows_round_trip_below_preamble(
    files, content, file, write_settings, read_settings
):
    await files.write(content, file, preamble="Stock\n", **write_settings)
    rows = await files.read(None, file, skip_rows=1, **read_settings)
    assert rows == await files.read(content)


async def test_null_row_marker_is_invisible_to_other_readers(files):
    await files.write("a,b\n,\n1,x\n", "out.xlsx")
    sheet = openpyxl.load_workbook(files.project_directory / "out.xlsx").active
    assert list(sheet.values) == [("a", "b"), BLANK, ("1", "x")]


@pytest.mark.parametrize(
    ("content", "file", "settings", "skipped_row_count"),
    [
        ("a,b\n1,x\n3,z\n", "in.csv", {}, None),
        ("a,b\n1,x\n\n  \n3,z\n\n", "in.csv", {}, 3),
        ("Orders,\n,\na,b\n1,x\n,\n3,z\n", "in.csv", {}, 3),
        ('Orders,\na,b\n1,x\n,\n"3","z"\n', "in.csv", {}, 2),
        ("Orders\na,b\n1,x\n,\n3,z\n", "in.csv", {}, 2),
        ("Orders\na  b  \n1  x  \n      \n3  z  \n", "in.txt", {"columns": FIXED_COLUMNS}, 2),
        ("a,b\r\n1,x\r\n,\r\n3,z\r\n,\r\n", "in.csv", {}, 2),
        ("a,b\n1,x\n,\n3,z\n", "in.csv", {"blank_rows": "skip"}, 1),
        ("x\na,b\n1,x\n3,z\nEnd\n,\n", "in.csv", {"skip_rows": 1, "skip_footer": 1}, 3),
        ("Orders\na  b  \n1  x  \n\n3  z  \n", "in.txt", {"columns": FIXED_COLUMNS}, 2),
        ('{"a":"1","b":"x"}\n\n{"a":"3","b":"z"}\n', "in.jsonl", {}, 1),
        (None, "in.xlsx", {}, 3),
    ],
)
async def test_skipped_rows_are_counted(files, content, file, settings, skipped_row_count):
    if content is None:
        workbook = openpyxl.Workbook()
        for row in (["Orders"], [], ["a", "b"], [1, "x"], [], [3, "z"]):
            workbook.active.append(row)
        workbook.save(files.project_directory / file)
    else:
        files.project_directory.write(file, content.encode())
    steps = {"source": {"read": {"file": file, **settings}}, "total": {"count": {}}}
    await files.project_directory.expect_success(json.dumps({"tasks": {"load": {"flow": steps}}}))
    counts = [
        event.counts for event in files.project_directory.events if isinstance(event, Progress)
    ][-1]
    assert (counts["source"], counts.get("source.skipped")) == (2, skipped_row_count)


@pytest.mark.parametrize(
    "content",
    [
        "item,qty\nnut,5\nbolt,7\n,12\n",
        "item,qty\nnut,5\nbolt,7\n,12\n,\n",
        "item;note;price\nnut;a;1.000,10\nbolt;;0,2\n;;1.000,30\n",
        "item,qty\nnut,5\nbolt,7\nSumme,12\n",
    ],
)
async def test_totals_footer_is_a_bad_row(files, content):
    assert "line 4: this looks like a row of totals" in await files.expect_read_error(content)
    assert len(await files.read(content, skip_footer=1)) == 2


async def test_totals_footer_is_detected_across_blocks(files):
    content = "item,qty\n" + "nut,3\n" * 60_000 + ",180000\n"
    assert "line 60002: this looks like a row of totals" in await files.expect_read_error(content)


@pytest.mark.parametrize(
    "rows", ["nut,5\nbolt,7\n,13\n", ",5\nbolt,7\n,12\n", "nut,5\n,5\n", "nut,0\nbolt,0\n,0\n"]
)
async def test_last_row_without_evidence_of_totals_is_data(files, rows):
    assert len(await files.read("item,qty\n" + rows)) == rows.count("\n")
