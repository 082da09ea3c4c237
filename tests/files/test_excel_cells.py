"""Cell types, XML forms and .xls variants, and values that Excel cannot store."""

import struct
from contextlib import closing
from datetime import datetime, time
from io import BytesIO
from zipfile import ZipFile

import openpyxl
import pyarrow as pa
import pytest
import xlsxwriter
import xlwt

from packtrain_flow.files import WriteFile, prepare_writer


def build_xlsx(values, number_format, uses_1904=False):
    with xlsxwriter.Workbook(buffer := BytesIO(), {"date_1904": uses_1904}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["v", *values], workbook.add_format({"num_format": number_format}))
    return buffer.getvalue()


def build_xls(values, number_format="General", uses_1904=False):
    workbook = xlwt.Workbook()
    workbook.dates_1904 = uses_1904
    sheet = workbook.add_sheet("Data")
    style = xlwt.easyxf(num_format_str=number_format)
    for index, value in enumerate(["v", *values]):
        sheet.write(index, 0, value, style)
    workbook.save(buffer := BytesIO())
    return buffer.getvalue()


def build_xlsx_with_cell(cell_xml):
    source = ZipFile(BytesIO(build_xlsx([1], "General")))
    with source, ZipFile(buffer := BytesIO(), "w") as copy:
        for name in source.namelist():
            xml = source.read(name).decode()
            copy.writestr(name, xml.replace("><v>1</v></c>", f"{cell_xml}</c>"))
    return buffer.getvalue()


FORMATS = pytest.mark.parametrize(
    ("file", "build"), [("in.xlsx", build_xlsx), ("in.xls", build_xls)]
)


@FORMATS
@pytest.mark.parametrize(
    ("number_format", "uses_1904", "expected"),
    [
        ("[h]:mm", False, {0.3125: "07:30:00", 62.5: "1500:00:00", -1.5: "-36:00:00"}),
        ("[mm]:ss", True, {1.5 / 86_400: "00:00:01.500", 1: "24:00:00"}),
        ("hh:mm", True, {0.4375: "10:30:00", 0: "00:00:00", -0.25: "-06:00:00"}),
        ("yyyy-mm-dd", True, {45_000: "2027-03-16"}),
        ("yyyy-mm-dd", False, {61: "1900-03-01 00:00:00", 45_000.5: "2023-03-15 12:00:00"}),
        ("0", False, {1e-5: "0.00001", 12_345_678_901: "12345678901", 2**53 - 1: str(2**53 - 1)}),
    ],
)
async def test_number_format_selects_cell_type(
    files, file, build, number_format, uses_1904, expected
):
    rows = await files.read(build(expected, number_format, uses_1904), file)
    assert [row["v"] for row in rows] == list(expected.values())


@FORMATS
async def test_negative_date_number_is_row_error(files, file, build):
    message = await files.expect_read_error(build([45_000, -400], "yyyy-mm-dd"), file)
    assert "row 3: column 'v' contains the date number -400" in message


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [
        ("><v><![CDATA[777]]></v>", "777"),
        ("><v>7<!-- note -->8&#57;</v>", "789"),
        (' t="str"><v>a&amp;<![CDATA[<b></v>]]>&#13;c</v>', "a&<b></v>\rc"),
        (' t="inlineStr"><is><t><![CDATA[a<b]]></t></is>', "a<b"),
        (' t="inlineStr"><v>text</v>', "text"),
    ],
)
async def test_xml_forms_of_value_are_read(files, cell_xml, expected):
    assert await files.read_tuples(build_xlsx_with_cell(cell_xml), "in.xlsx") == [(expected,)]


@pytest.mark.parametrize("error", ["#SPILL!", "#CALC!", "#GETTING_DATA", "#FUTURE!"])
async def test_newer_error_cell_is_row_error(files, error):
    content = build_xlsx_with_cell(f' t="e"><v>{error}</v>')
    message = await files.expect_read_error(content, "in.xlsx")
    assert f"row 2: column 'v' contains the error {error}" in message
    assert await files.read_tuples(content, "in.xlsx", null_values=error) == [(None,)]


async def test_xls_with_embedded_zip_is_read(files):
    with ZipFile(theme := BytesIO(), "w") as archive:
        archive.writestr("theme/theme1.xml", "<theme/>")
    content = build_xls(["pear"]) + theme.getvalue().ljust(512, b"\0")
    assert await files.read_tuples(content, "in.xls") == [("pear",)]


async def test_xls_code_page_does_not_apply_to_unicode_text(files):
    utf16_record, ansi_record = (struct.pack("<3H", 0x42, 2, page) for page in (1200, 1252))
    content = build_xls(["Bolt", "é€ж"])
    assert utf16_record in content
    content = content.replace(utf16_record, ansi_record)
    assert await files.read_tuples(content, "in.xls") == [("Bolt",), ("é€ж",)]


async def test_workbook_format_is_detected_from_content(files):
    assert await files.read_tuples(build_xls([1]), "in.xlsx") == [("1",)]
    assert await files.read_tuples(build_xlsx([1], "0"), "in.xls") == [("1",)]


async def test_truncated_xls_is_rejected(files):
    message = await files.expect_read_error(build_xls([1])[:1500], "in.xls")
    assert "in.xls cannot be read as a workbook" in message


async def test_rust_panic_becomes_task_error(files):
    # The flags of the string "v" announce fields that its record lacks.
    content = build_xls([1]).replace(b"\x01\x00\x00v", b"\x01\x00\x7fv")
    message = await files.expect_read_error(content, "in.xls")
    assert "in.xls cannot be read as a workbook" in message


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            pa.array([10**18, 10**18 + 100], pa.timestamp("ns")),
            [datetime(2001, 9, 9, 1, 46, 40), "2001-09-09 01:46:40.0000001"],
        ),
        (pa.array([10**9, 1], pa.time64("ns")), [time(0, 0, 1), "00:00:00.000000001"]),
        (pa.array([2_932_896, 2_932_897], pa.date32()), [datetime(9999, 12, 31), "10000-01-01"]),
        (pa.array([0.0, 5e-324]), [0, "5e-324"]),
    ],
)
def test_value_that_excel_would_change_is_written_as_text(tmp_path, values, expected):
    rows = pa.record_batch({"v": values})
    path = tmp_path / "out.xlsx"
    with closing(prepare_writer(path, rows.schema, WriteFile())) as writer:
        writer.open(path)
        writer.write(rows)
        writer.finish()
    assert [row[0] for row in openpyxl.load_workbook(path).active.values] == ["v", *expected]
