"""Flat file and Excel components."""

from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pytest

from support.pipelines import (
    RunnablePipeline,
    build_excel_manager,
    build_flat_file_manager,
    get_dispositions,
)


async def test_flat_file_source_binds_by_position_and_accepts_any_line_end(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", b'x,y,z\r\n1,"a,""b""", c \n2\r3,d,e,f,\r\n\r\n4,,""')
    rows = flow.add_flat_file_source(["id i4", "name str 9", "rest str 9"], quote='"')
    assert await flow.run(rows) == [
        (1, 'a,"b"', " c "),
        (2, "", ""),
        (3, "d", "e,f,"),
        (0, "", ""),
        (4, "", ""),
    ]


@pytest.mark.parametrize(
    ("nulls", "expected"), [(True, (None,) * 4), (False, (0, "", False, datetime(1899, 12, 30)))]
)
async def test_flat_file_source_retain_nulls(ssis, nulls, expected):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", b'h\n,"",,\n')
    assert await flow.run(
        flow.add_flat_file_source(["a i4", "b str 5", "c bool", "d date"], nulls=nulls, quote='"')
    ) == [expected]


async def test_flat_file_source_does_not_parse_unused_column(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", "a,b,c\n1," + "x" * 99 + ",too long\n")
    assert await flow.run(flow.add_flat_file_source(["a i4"], layout="abc")) == [(1,)]
    flow = RunnablePipeline(ssis)
    failure = await flow.expect_failure(
        flow.add_flat_file_source(["a i4", "c str 3"], layout="abc")
    )
    assert "line 2, column c: 'too long' is longer than 3" in failure


@pytest.mark.parametrize(
    ("locale", "line", "day"),
    [
        (1033, "$1,234.567;1/2/2027 1:05 PM", datetime(2027, 1, 2, 13, 5)),
        (1033, "1234.56;25/12/27", datetime(2027, 12, 25)),
        (1031, "1.234,567;1.2.2027", datetime(2027, 2, 1)),
        (2057, "1234.569;1/2/99", datetime(1999, 2, 1)),
    ],
)
async def test_flat_file_source_parses_by_locale(ssis, locale, line, day):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", f"h\n{line}\n")
    rows = flow.add_flat_file_source(
        ["n numeric 9 2", "d dbTimeStamp"], delimiter=";", locale=locale
    )
    assert await flow.run(rows) == [(Decimal("1234.56"), day)]


async def test_flat_file_source_warns_of_swapped_day_and_month(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", "h\n03/02/2027\n25/12/2027\n")
    assert await flow.run(flow.add_flat_file_source(["d dbDate"])) == [
        (date(2027, 3, 2),),
        (date(2027, 12, 25),),
    ]
    assert any(
        "line 3, column 'd': '25/12/2027' is no %m/%d/%Y date" in message for message in ssis.log
    )


@pytest.mark.parametrize(
    ("content", "manager"),
    [
        ("h\nŽ|1\n".encode("utf-16"), {"Unicode": "True"}),
        ("h\nŽ|1\n".encode("utf-16-le"), {"Unicode": "True"}),
        ("h\nŽ|1\n".encode("utf-8-sig"), {"CodePage": 65001}),
        ("title\n\nh\nŽ|1\n".encode("cp1250"), {"CodePage": 1250, "HeaderRowsToSkip": 2}),
        ("h\nunits\nŽ|1\n".encode("cp1252"), {"DataRowsToSkip": 1}),
        ("Ž|1;".encode("cp1252"), {"ColumnNamesInFirstDataRow": None, "end": ";"}),
        ("h|\r\nŽ|1|\n".encode("cp1252"), {"end": "|\r\n"}),
        (
            "a\nb\nh\nŽ|1\n".encode("cp1252"),
            {"expressions": {"HeaderRowsToSkip": "1 + 1", "CodePage": "1252"}},
        ),
        ("Ž|1\n".encode("cp1252"), {"expressions": {"ColumnNamesInFirstDataRow": "1 > 2"}}),
        ("h\nŽ1\n".encode("cp1252"), {"widths": [1, None]}),
        ("hhŽ1".encode("cp1252"), {"widths": [1, 1]}),
    ],
)
async def test_flat_file_source_layouts(ssis, content, manager):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", content)
    assert await flow.run(
        flow.add_flat_file_source(["a wstr 1", "b i4"], delimiter="|", **manager)
    ) == [("Ž", 1)]


async def test_flat_file_source_preserves_fixed_width_spaces_and_single_column_lines(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", 'h\n a  7x,"y\n')
    flow.add_recordset(flow.add_flat_file_source(["line str 20"], file="in.csv"), variable="other")
    ssis.write("fixed.txt", ssis.read("in.csv"))
    assert await flow.run(
        flow.add_flat_file_source(
            ["a str 3", "b i4", "c str 9"], file="fixed.txt", widths=[3, 2, None]
        )
    ) == [(" a ", 7, 'x,"y')]
    assert flow.get_rows("other") == [(' a  7x,"y',)]


async def test_flat_file_source_adds_file_name_column(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", "a\n1\n")
    flow.managers.append(build_flat_file_manager("in.csv", "a"))
    source = flow.add("FlatFileSource", {"FileNameColumnName": "file"}, "in.csv")
    rows = source.add_output("Output", [("a i4", {}, {}), ("file wstr 260", {}, {})], ["a i4"])
    assert await flow.run(rows) == [(1, "C:\\in.csv")]


async def test_flat_file_source_applies_column_dispositions_and_redirects_raw_line(
    ssis_project,
):
    flow = RunnablePipeline(ssis_project)
    ssis_project.write("in.csv", b'h\n1,abc,x,ab\nx,"a\nb",1,ab\n3,ab,3,"a""bc"\n4,ab,4,ab\n')
    dispositions = {
        "a": get_dispositions("redirect"),
        "b": get_dispositions("fail", "ignore"),
        "c": get_dispositions("ignore"),
        "d": get_dispositions("fail", "redirect"),
    }
    rows = flow.add_flat_file_source(
        ["a i4", "b str 2", "c i4", "d str 2"], dispositions=dispositions, quote='"'
    )
    flow.add_recordset(flow.errors, variable="other")
    assert await flow.run(rows) == [(1, "ab", None, "ab"), (4, "ab", 4, "ab")]
    assert flow.get_rows("other") == [
        ('x,"a\nb",1,ab', -1071607676, 1),
        ('3,ab,3,"a""bc"', -1071607675, 4),
    ]


async def test_flat_file_source_mixes_fail_and_redirect_columns(ssis):
    flow = RunnablePipeline(ssis)
    ssis.write("in.csv", "h\nx,1\n2,y\n")
    assert "line 3, column b" in await flow.expect_failure(
        flow.add_flat_file_source(
            ["a i4", "b i4"], dispositions={"a": get_dispositions("redirect")}
        )
    )


async def test_flat_file_copy_preserves_bytes_outside_code_page(ssis):
    flow = RunnablePipeline(ssis)
    content = "a,b\r\nÁÍ”,é\r\n".encode()
    ssis.write("in.csv", content)
    flow.add_flat_file_destination(flow.add_flat_file_source(["a str 20", "b str 20"]))
    await flow.run()
    assert (ssis / "out.csv").read_bytes() == content


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 'a,b\r\n1,x,"y\r\n2,\r\n'),
        ({"quote": '"', "unquoted": "a"}, 'a,"b"\r\n1,"x,"y"\r\n2,""\r\n'),
        (
            {"quote": '"', "settings": {"EscapeQualifier": True}},
            '"a","b"\r\n"1","x,""y"\r\n"2",""\r\n',
        ),
        (
            {"settings": {"Header": "top\n"}, "ColumnNamesInFirstDataRow": None, "end": "\n"},
            'top\n1,x,"y\n2,\n',
        ),
        ({"settings": {"Overwrite": False}}, 'old\r\n1,x,"y\r\n2,\r\n'),
        ({"layout": "bza", "delimiter": "|"}, 'b|z|a\r\nx,"y||1\r\n||2\r\n'),
        ({"layout": "abz", "widths": [2, 5, None]}, 'a b    \r\n1 x,"y \r\n2      \r\n'),
        ({"widths": [2, None]}, 'a b\r\n1 x,"y\r\n2 \r\n'),
        ({"widths": [2, 4]}, 'a b   1 x,"y2     '),
    ],
)
async def test_flat_file_destination(ssis, options, expected):
    flow = RunnablePipeline(ssis)
    ssis.write("out.csv", b"old\r\n")
    flow.add_flat_file_destination(
        flow.add_rows_source(["a i4", "b wstr 9"], (1, 'x,"y'), (2, None)), **options
    )
    await flow.run()
    assert (ssis / "out.csv").read_bytes() == expected.encode()


async def test_flat_file_destination_formats_as_ssis_and_truncates_without_rows(ssis):
    flow = RunnablePipeline(ssis)
    columns = [
        "a bool",
        "b numeric 5 2",
        "c cy",
        "d dbTimeStamp",
        "e dbTimeStamp2 3",
        "f guid",
        "g r8",
        "h dbDate",
    ]
    guid = "0a1b2c3d-0000-0000-0000-00000000000f"
    line = f"1,0.5,12.50,2027-01-31 13:05:00.25,2027-01-31,{guid},1.5,2027-01-31"
    ssis.write("in.csv", f"h\n{line}\n")
    flow.add_flat_file_destination(
        flow.add_flat_file_source(columns), ColumnNamesInFirstDataRow=None
    )
    await flow.run()
    assert ssis.read("out.csv") == (
        f"True,.50,12.5,2027-01-31 13:05:00.250000000,2027-01-31 00:00:00.000,{{{guid.upper()}}},1.5,2027-01-31\n"
    )
    ssis.write("in.csv", "h\n")
    await flow.run()
    assert ssis.read("out.csv") == ""


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name.replace("_", " "))
        for row in rows:
            sheet.append(row)
    book.save(path)


SALES = [
    ["No.", None, "Day", "Day"],
    [1, "a", date(2027, 1, 31), "x"],
    ["two", None, None, "y"],
    [3, "c", None, "z"],
]


@pytest.mark.parametrize(
    ("settings", "columns", "expected"),
    [
        (
            {"OpenRowset": "'All Sales$'"},
            ["Day1 wstr 9", "No# r8", "F2 wstr 9", "Day date"],
            [("x", 1, "a", datetime(2027, 1, 31)), ("y", None, None, None), ("z", 3, "c", None)],
        ),
        ({"AccessMode": 1, "OpenRowsetVariable": "User::sheet"}, ["No# r8"], [(1,), (None,), (3,)]),
        ({"OpenRowset": "All Sales$C1:D2"}, ["Day1 wstr 9"], [("x",)]),
        (
            {
                "AccessMode": 2,
                "SqlCommand": "SELECT F2 AS code, [No#] FROM [All Sales$] WHERE F2 IS NOT NULL AND F2 <> 'A'",
            },
            ["code wstr 9", "No# r8"],
            [("c", 3)],
        ),
    ],
)
async def test_excel_source(ssis, settings, columns, expected):
    flow = RunnablePipeline(ssis)
    save_workbook(ssis / "in.xlsx", cover=[["No#"], [9]], All_Sales=SALES)
    flow.managers.append(build_excel_manager("in.xlsx"))
    rows = flow.add_source("ExcelSource", columns, settings, "in.xlsx")
    assert await flow.run(rows, variables={"sheet": "'All Sales$'"}) == expected


async def test_excel_source_extracts_path_from_computed_connection_string(ssis):
    flow = RunnablePipeline(ssis)
    save_workbook(ssis / "real.xlsx", S=[[], [None, "a", 1]])
    connection_string = (
        '"Provider=ACE;Data Source = " + @file + ";Extended Properties=\\"Excel 12.0;HDR=NO\\""'
    )
    flow.managers.append(
        build_excel_manager("saved.xlsx", expressions={"ConnectionString": connection_string})
    )
    rows = flow.add_source(
        "ExcelSource", ["F2 r8", "F1 wstr 9", "F4 wstr 9"], {"OpenRowset": "S$"}, "saved.xlsx"
    )
    assert await flow.run(rows, variables={"file": "C:\\real.xlsx"}) == [(1, "a", None)]


async def test_excel_destinations_append_to_sheets(ssis):
    flow = RunnablePipeline(ssis)
    save_workbook(ssis / "out.xlsx", notes=[["keep"]], big=[["name", "n"], ["old", 9]])
    flow.managers.append(build_excel_manager("out.xlsx"))
    big, small = flow.add_conditional_split(
        flow.add_rows_source(["n i4", "name wstr 9"], (1, "a"), (20, "b")), "{n} > 9"
    )
    flow.add_destination("ExcelDestination", big, {"OpenRowset": "big$"}, "out.xlsx")
    flow.add_destination("ExcelDestination", small, {"OpenRowset": "`small`"}, "out.xlsx")
    await flow.run()
    assert {
        sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(ssis / "out.xlsx")
    } == {
        "notes": [("keep",)],
        "big": [("name", "n"), ("old", 9), ("b", 20)],
        "small": [("n", "name"), (1, "a")],
    }
