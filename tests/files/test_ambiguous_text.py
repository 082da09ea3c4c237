"""Text that a naive parser loads as wrong data."""

import csv
import gzip
import io
from decimal import Decimal

import pytest

BYTE_COLUMNS = {"name": {"width": 10}, "cents": {"width": 6, "type": "int"}}
BYTE_COUNTED = "Muller    512000\nMüller   734000\n"
UNRELATED_QUOTES = 'id\ttitle\tyear\n1\t"Night\t1999\n2\tRoad\t2001\n3\t12"\t2005\n'


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ("a,b\n1,x\ry\n2,z\n", {}, [("1", "x\ry"), ("2", "z")]),
        ("a,b\r\r\n1,x\r\r\n", {}, [("1", "x")]),
        ('a,b\n1,x\n\ufeff"A",b\n2,y\na,b\n', {}, [("1", "x"), ("2", "y")]),
        ("a,b\na,b\n", {"repeated_header": "keep"}, [("a", "b")]),
        ("a,b\n1,x\n,\n,\n", {}, [("1", "x")]),
        ('a,b\n1,"x\ny, z"\n', {}, [("1", "x\ny, z")]),
        ('a,b,c\n1,"Elm St, 5\nFloor 2, left",90\n', {}, [("1", "Elm St, 5\nFloor 2, left", "90")]),
        ('a,b,c\n1,"p, q\nr, s, t\nu, v",2\n', {}, [("1", "p, q\nr, s, t\nu, v", "2")]),
        ('"a","b"\n1,x\na,b\n\ufeff"a","b"\n', {}, [("1", "x")]),
        ('a,b\n"x \\"y\\"",\\N\n1\\,2,\\t\n', {"escape": "\\"}, [('x "y"', None), ("1,2", "\t")]),
        (
            'a,b\n"2,49","1,250"\n',
            {"columns": {"a": "decimal", "b": "decimal"}},
            [(Decimal("2.49"), Decimal("1.25"))],
        ),
        (
            BYTE_COUNTED,
            {"columns": BYTE_COLUMNS, "header": False, "width_unit": "bytes"},
            [("Muller", 512000), ("Müller", 734000)],
        ),
    ],
)
async def test_ambiguous_text_yields_exact_rows(files, content, settings, expected):
    assert await files.read_tuples(content, **settings) == expected


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (UNRELATED_QUOTES, {}, "line 2: a quote encloses lines that are complete rows"),
        ('a,b\n1,"x \\"y\\" z"\n', {}, "set escape:"),
        ("a,b\n1,x\nb,a\ny,2\n", {}, "line 3: the header is repeated with its columns in another"),
        ("a\nx\na\n", {}, "line 3: the row equals the header"),
        ("email\nann\nbob\n\ncy;di\n", {}, "the rows above it may be data"),
        ("a,b\n1,2\n3,4\n\nx,y,z\n5,6,7\n", {}, "the rows above it may be data"),
        ('a,b\n"2,49","1,250"\n', {"columns": {"b": "float"}}, "set 'decimal_mark'"),
        (BYTE_COUNTED, {"columns": BYTE_COLUMNS, "header": False}, "line 2: the widths seem"),
        ("Muller    5120\n", {"columns": BYTE_COLUMNS, "header": False}, "line is too short"),
        (gzip.compress(b"a\n1\n"), {"format": "csv"}, "gzip compression is not supported"),
    ],
)
async def test_ambiguous_text_is_rejected_by_cause(files, content, settings, expected):
    assert expected in await files.expect_read_error(content, **settings)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "content",
    [
        'a,b\n"1","x"\n,\n,\n',
        'a\n"x"\n\n',
        'a\n\n"x;y"\n',
        'a,b\n"a",b\n',
        'a,b\n"1","x\n2,y"\n',
    ],
)
async def test_written_rows_read_back(files, content, line_end):
    output = await files.write(content, "out.csv", line_end=line_end)
    expected = await files.read(content, blank_rows="keep", skip_rows=0)
    assert await files.read(None, "out.csv") == expected
    assert list(csv.reader(io.StringIO(output.decode()))) == list(csv.reader(io.StringIO(content)))


@pytest.mark.parametrize("content", ['a,b\n1,x\n"a",b\n', 'name\n"Name"\n'])
@pytest.mark.parametrize(("file", "settings"), [("out.csv", {"quote_all": True}), ("out.xlsx", {})])
async def test_written_row_that_equals_header_reads_back(files, content, file, settings):
    await files.write(content, file, **settings)
    assert await files.read(None, file) == await files.read(content, repeated_header="keep")


async def test_fixed_width_writer_rejects_row_that_equals_header(files):
    message = await files.expect_write_error(
        'a,b\n1,x\n"a",b\n', "out.txt", widths={"a": 2, "b": 2}
    )
    assert "line 3, column a: " in message
    assert "equals the header" in message


@pytest.mark.parametrize("quote", ['"', ""])
async def test_escaped_values_round_trip(files, quote):
    content = 'a,b\n"x""\\n,\ny",\\N\n'
    await files.write(content, "out.csv", escape="\\", quote=quote)
    assert await files.read(None, "out.csv", escape="\\", quote=quote) == await files.read(content)


async def test_writer_pads_to_byte_widths(files):
    settings = {"widths": {"name": 10, "cents": 6}, "width_unit": "bytes", "header": False}
    output = await files.write("name,cents\nMuller,512000\nMüller,734000\n", "out.txt", **settings)
    assert output.decode() == BYTE_COUNTED


async def test_utf8_sig_escapes_formulas_but_not_numbers(files):
    output = await files.write("a\n=A1\n-5\n-1.5e-7\n", "out.csv", encoding="utf-8-sig")
    assert output.decode("utf-8-sig") == "a\n'=A1\n-5\n-1.5e-7\n"


async def test_json_lines_retain_nested_values(project_directory):
    content = '{"j":{"x":[1.0,null]}}\n{"j":"text"}\n{"j":null}\n'
    project_directory.write("in.jsonl", content.encode())
    await project_directory.expect_success(
        "tasks: {copy: {flow: {source: {read: in.jsonl}, target: {write: out.jsonl}}}}"
    )
    assert (project_directory / "out.jsonl").read_text() == content


@pytest.mark.parametrize(
    ("file", "expected"),
    [("s3://bucket/out.csv", "URL scheme 's3'"), ("out.csv.gz", "gzip compression")],
)
async def test_url_or_compressed_target_is_rejected(files, file, expected):
    assert expected in await files.expect_write_error("a\n1\n", file, format="csv")
