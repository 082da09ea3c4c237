import json
from datetime import date, datetime
from zipfile import ZipFile

import openpyxl
import pytest
from openpyxl.styles import Font


def read_sheet_values(project_directory):
    return {
        sheet.title: list(sheet.values)
        for sheet in openpyxl.load_workbook(project_directory / "out.xlsx")
    }


@pytest.fixture
def template(project_directory):
    workbook = openpyxl.Workbook()
    workbook.active.title = "Data"
    workbook.active.append(["Day", "Unused", "N"])
    workbook.active["A1"].font = workbook.active["A9"].font = Font(bold=True)
    workbook.create_sheet("Sums")["A1"] = "=SUM(Data!C:C)"
    workbook.save(project_directory / "out.xlsx")
    return workbook


async def test_append_adds_rows_below_last_row_by_header_name(files, project_directory, template):
    for index in (1, 2):
        await files.write(
            f"n,day\n{index},2027-01-31\n", "out.xlsx", {"n": "int", "day": "date"}, mode="append"
        )
    day = datetime(2027, 1, 31)
    assert read_sheet_values(project_directory) == {
        "Data": [("Day", "Unused", "N"), (day, None, 1), (day, None, 2)],
        "Sums": [("=SUM(Data!C:C)",)],
    }
    assert openpyxl.load_workbook(project_directory / "out.xlsx")["Data"]["A1"].font.bold
    with ZipFile(project_directory / "out.xlsx") as archive:
        assert archive.read("xl/styles.xml").count(b'numFmtId="14"') == 1
    assert await files.read_tuples(None, "out.xlsx", columns={"day": "date"}) == [
        (date(2027, 1, 31), None, index) for index in "12"
    ]


async def test_append_creates_missing_workbook_or_sheet(files, project_directory):
    for sheet in ("a & b", "second", "a & b"):
        await files.write("n\n=1\n", "out.xlsx", mode="append", sheet=sheet)
    assert read_sheet_values(project_directory) == {
        "a & b": [("n",), ("=1",), ("=1",)],
        "second": [("n",), ("=1",)],
    }


async def test_append_failure_leaves_workbook_unchanged(files, project_directory, template):
    before = (project_directory / "out.xlsx").read_bytes()
    assert "unknown column 'x'" in await files.expect_write_error(
        "x\n1\n", "out.xlsx", mode="append"
    )
    assert (project_directory / "out.xlsx").read_bytes() == before


async def test_parallel_appends_are_all_committed(project_directory):
    project_directory.write("in.csv", "n\n1\n")
    write = {"file": "out.xlsx", "mode": "append"}
    tasks = {name: {"flow": {"a": {"read": "in.csv"}, "b": {"write": write}}} for name in "abc"}
    result = await project_directory.run(json.dumps({"tasks": tasks}))
    written = [
        cell for path, cell in result.tasks.items() if "/" in path and cell.status == "succeeded"
    ]
    assert len(written) == (
        len(read_sheet_values(project_directory)["Sheet1"]) - 1
        if (project_directory / "out.xlsx").exists()
        else 0
    )


async def test_range_is_written_and_read(files, project_directory):
    await files.write("a,b\n1,2\n3,4\n", "out.xlsx", range="Data!B3:C")
    assert read_sheet_values(project_directory)["Data"][2:] == [
        (None, "a", "b"),
        (None, "1", "2"),
        (None, "3", "4"),
    ]
    assert await files.read(None, "out.xlsx", range="Data!C3:C4") == [{"b": "2"}]


async def test_appended_dates_use_1904_epoch_of_workbook(files, project_directory, template):
    template.epoch = datetime(1904, 1, 1)
    template.save(project_directory / "out.xlsx")
    await files.write("day\n2027-01-31\n", "out.xlsx", {"day": "date"}, mode="append")
    assert read_sheet_values(project_directory)["Data"][1] == (datetime(2027, 1, 31), None, None)


def save_rows(project_directory, rows):
    workbook = openpyxl.Workbook()
    workbook.active.title = "Data"
    for row in rows:
        workbook.active.append(row)
    workbook.save(project_directory / "out.xlsx")


async def test_append_to_range_retains_cells_beside_it(files, project_directory):
    rows = [("region", None, None, "note"), *[("north", None, None, "=1+1")] * 4]
    save_rows(project_directory, rows)
    for value in "xy":
        await files.write(f"id\n{value}\n", "out.xlsx", mode="append", range="Data!B1:B")
    assert read_sheet_values(project_directory)["Data"] == [
        ("region", "id", None, "note"),
        ("north", "x", None, "=1+1"),
        ("north", "y", None, "=1+1"),
        *rows[3:],
    ]


async def test_null_row_belongs_only_to_its_range(files):
    await files.write("a,b\n", "out.xlsx", range="A1:B")
    await files.write("c,d\n,\n3,4\n", "out.xlsx", mode="append", range="D1:E")
    assert await files.read_tuples(None, "out.xlsx", range="A1:B") == []
    assert await files.read_tuples(None, "out.xlsx", range="E1:E") == [(None,), ("4",)]
    assert await files.read_tuples(None, "out.xlsx", range="D1:E") == [(None, None), ("3", "4")]


async def test_append_retains_last_row_of_error_cells(files, project_directory):
    save_rows(project_directory, [["n"], ["#N/A"]])
    await files.write("n\nx\n", "out.xlsx", mode="append")
    assert read_sheet_values(project_directory)["Data"] == [("n",), ("#N/A",), ("x",)]


async def test_append_never_overwrites_formula(files, project_directory):
    save_rows(project_directory, [["n"], ["=1+1"]])
    message = await files.expect_write_error("n\nx\n", "out.xlsx", mode="append")
    assert "overwrite the formula in cell A2" in message


async def test_replace_without_sheet_never_drops_other_sheets(files, project_directory, template):
    assert "lose its sheet 'Sums'" in await files.expect_write_error("a\n1\n", "out.xlsx")
    assert list(read_sheet_values(project_directory)) == ["Data", "Sums"]


async def test_replace_of_range_never_drops_cells_outside_it(files, project_directory):
    save_rows(project_directory, [["title"], [None, "a"]])
    message = await files.expect_write_error("a\n1\n", "out.xlsx", range="Data!B2:B")
    assert "lose the cell A1" in message
    save_rows(project_directory, [[], [None, "a"], [None, "old"], [None, "old"]])
    await files.write("a\nnew\n", "out.xlsx", range="Data!B2:B")
    assert read_sheet_values(project_directory)["Data"][1:] == [(None, "a"), (None, "new")]
