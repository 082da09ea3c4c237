from contextlib import closing
from datetime import date, datetime, time
from decimal import Decimal
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pyarrow as pa
import pytest

from packtrain.errors import TaskError
from packtrain_flow.files import WriteFile, prepare_writer

FILE = "in.xlsx"


def build_workbook(rows, cells=None, **earlier_sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, content in {**earlier_sheets, "Data": rows}.items():
        sheet = workbook.create_sheet(name)
        for row in content:
            sheet.append(row)
    for cell_reference, value in (cells or {}).items():
        sheet[cell_reference] = value
    workbook.save(saved := BytesIO())
    return saved.getvalue()


async def test_undeclared_cells_are_text(files):
    row = ["007", "NA", 12, 0.1 + 0.2, 1e-12, date(2024, 1, 31), time(9, 30), True, "1" * 20]
    assert await files.read_tuples(build_workbook([list("abcdefghi"), row]), FILE) == [
        ("007", "NA", "12", "0.3", "1e-12", "2024-01-31", "09:30:00", "true", "1" * 20)
    ]


async def test_declared_cells_keep_every_digit(files):
    row = [
        0.123456789012345,
        0.1234567890123,
        datetime(2024, 1, 31, 9, 30),
        date(2024, 2, 1),
        time(9),
    ]
    columns = {"a": "decimal", "b": "float", "c": "datetime", "d": "date", "e": "time"}
    rows = await files.read_tuples(
        build_workbook([list(columns), row]), FILE, columns=columns, date_format="%d/%m/%y"
    )
    assert rows == [(Decimal("0.123456789012345"), *row[1:])]


async def test_decimal_mark_applies_only_to_text_cells(files):
    content = build_workbook([["p"], [1.234], ["1.234"], ["2,5"]])
    assert await files.read_tuples(content, FILE, columns={"p": "float"}) == [
        (1.234,),
        (1234,),
        (2.5,),
    ]


@pytest.mark.parametrize("columns", [{}, {"id": "string"}])
async def test_table_is_detected_below_title_and_after_cover_sheet(files, columns):
    rows = [["Stock"], [], [None, "id", "name"], [None, 1, "x"], [], [None, 2, "y"]]
    content = build_workbook(rows, Cover=[["Monthly export"]])
    assert await files.read_tuples(content, FILE, columns=columns) == [("1", "x"), ("2", "y")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [("1", "x"), ("2", "y")]),
        ({"columns": {"id": "int"}}, [(1, "x"), (2, "y")]),
        ({"repeated_header": "keep"}, [("1", "x"), ("id", "name"), ("2", "y")]),
        ({"range": "B1:C4", "lenient": True}, [("1", "x"), ("id", "name"), ("2", "y")]),
    ],
)
async def test_repeated_header_is_skipped_unless_retained(files, settings, expected):
    rows = [[None, "id", "name"], [None, 1, "x"], [None, "id", "name"], [None, 2, "y"]]
    assert await files.read_tuples(build_workbook(rows), FILE, **settings) == expected


async def test_ambiguous_sheet_requires_sheet_setting(files):
    content = build_workbook([["id", "name"], [1, "x"]], Cover=[["Monthly export"], ["January"]])
    assert "'Cover' or 'Data'; set 'sheet'" in await files.expect_read_error(content, FILE)


async def test_table_below_sample_is_not_treated_as_empty_sheet(files):
    content = build_workbook([[" "]] * 1100 + [["a"], [1]])
    assert "set 'skip_rows'" in await files.expect_read_error(content, FILE)
    assert await files.read_tuples(content, FILE, skip_rows=1100) == [("1",)]


async def test_sheet_is_selected_by_name(files):
    content = build_workbook([["a"], [2]], First=[["a"], [1]])
    assert await files.read_tuples(content, FILE) == [("1",)]
    assert await files.read_tuples(content, FILE, sheet="data") == [("2",)]
    assert "did you mean 'Data'" in await files.expect_read_error(content, FILE, sheet="Date")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"B1500": "soon"}, "row 1500, column id: 'soon' is not a valid int"),
        ({"B1500": date(2024, 1, 31)}, "row 1500, column id"),
        ({"B3": 1234567890123456789}, "is a rounded number"),
        ({"C3": "#DIV/0!"}, "row 3: column 'name' contains the error #DIV/0!"),
        ({"C3": "=1+1"}, "cell C3: the formula has no saved result"),
        ({"E3": "note"}, "row 3: a cell is filled beside the table"),
        ({"A1500": "note"}, "row 1500: a cell is filled beside the table"),
        ({"XFD1048576": "far"}, "the limit is 50,000,000 cells"),
    ],
)
async def test_unreadable_cells_are_reported(files, cells, expected):
    depth = 1100 if any("1500" in cell_reference for cell_reference in cells) else 2
    content = build_workbook([[None, "id", "name"], *[[None, 1, "x"]] * depth], cells)
    assert expected in await files.expect_read_error(content, FILE, columns={"id": "int"})


async def test_error_cell_in_null_values_is_null(files):
    content = build_workbook([["a", "b"], [1, "#N/A"]])
    assert await files.read_tuples(content, FILE, null_values="#N/A") == [("1", None)]


async def test_zip_bomb_and_non_workbook_are_rejected(files):
    with ZipFile(bomb := BytesIO(build_workbook([["a"]])), "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", b" " * (33 << 20))
    assert "unpacks to 33 MB" in await files.expect_read_error(bomb.getvalue(), FILE)
    for content in (b"a,b\n1,2\n", build_workbook([["a"]])[:-40]):
        assert "cannot be read as a workbook" in await files.expect_read_error(content, FILE)


async def test_text_stays_text_and_nothing_is_rounded(files):
    columns = {"n": "int", "p": "decimal", "d": "date", "t": "datetime"}
    content = (
        "=s,n,p,d,t\n"
        "=1+1,123456789012345,12.5,2024-01-31,2024-01-31 09:30:00.25\n"
        "007,1234567890123456,0.1234567890123456,1899-12-31,2024-01-31 09:30:00.000001\n"
    )
    sheet = openpyxl.load_workbook(
        BytesIO(await files.write(content, "out.xlsx", columns, sheet="Out"))
    )["Out"]
    assert list(sheet.values) == [
        ("=s", "n", "p", "d", "t"),
        (
            "=1+1",
            123456789012345,
            12.5,
            datetime(2024, 1, 31),
            datetime(2024, 1, 31, 9, 30, 0, 250000),
        ),
        (
            "007",
            "1234567890123456",
            "0.1234567890123456",
            "1899-12-31",
            "2024-01-31 09:30:00.000001",
        ),
    ]
    assert {cell.data_type for cell in sheet["A"]} == {"s"}


async def test_oversized_cell_is_rejected(files):
    message = await files.expect_write_error("a\n" + "😀" * 16_384, "out.xlsx")
    assert "32,767 characters" in message


def test_rows_beyond_sheet_limit_are_rejected(tmp_path):
    rows = pa.record_batch({"a": pa.arange(0, 1_048_576)})
    with closing(prepare_writer(tmp_path / FILE, rows.schema, WriteFile())) as writer:
        writer.open(tmp_path / FILE)
        with pytest.raises(TaskError, match="at most 1,048,576 rows"):
            writer.write(rows)


async def test_writing_named_sheet_never_drops_other_sheets(files, project_directory):
    project_directory.write("out.xlsx", build_workbook([["a"]]))
    assert "lose its sheet 'Data'" in await files.expect_write_error(
        "a\n1\n", "out.xlsx", sheet="New"
    )
    assert "Invalid Excel character" in await files.expect_write_error(
        "a\n", "new.xlsx", sheet="a/b"
    )
