from contextlib import closing

import pyarrow as pa
import pytest

from packtrain_flow.files import UnwritableError, WriteFile, prepare_writer

TYPED = {"n": "int", "p": "decimal", "q": "decimal(6,2)", "d": "date", "t": "datetime", "b": "bool"}
TYPED_ROWS = (
    "n,p,q,d,t,b\n"
    "1,12.5,0.00,2024-02-01,2024-02-01 10:00:00,true\n"
    "-2,0.00000001,,,2024-02-13 10:00:00.25,false\n"
    "3,100,1.50,2024-02-13,,\n"
)


async def test_typed_values_are_written_in_canonical_format(files):
    assert await files.write(TYPED_ROWS, "out.csv", TYPED) == TYPED_ROWS.encode()


async def test_text_is_written_unchanged_and_quoted_only_where_it_must_be(files):
    content = 'a,b\n007,NA\n"",\n"x\r\ny","say ""hi"""\n=1+1,"a,b"\n'
    assert await files.write(content, "out.csv") == content.encode()


async def test_localized_dialect_round_trips(files):
    settings = {
        "delimiter": ";",
        "decimal_mark": ",",
        "date_format": "%d.%m.%Y",
        "encoding": "utf-16",
    }
    written = await files.write(TYPED_ROWS, "out.csv", TYPED, line_end="\r\n", **settings)
    assert "\r\n1;12,5;0,00;01.02.2024;01.02.2024 10:00:00;true\r\n" in written.decode("utf-16")
    read_back = await files.read(None, "out.csv", columns=TYPED, encoding="utf-16")
    assert read_back == await files.read(TYPED_ROWS, columns=TYPED)


async def test_field_format_settings_are_applied(files):
    content = "a,b\nNULL,\n"
    assert await files.write(content, "a.tsv", header=False) == b"NULL\t\n"
    assert await files.write(content, "b.csv", quote_all=True) == b'"a","b"\n"NULL",\n'
    assert await files.write(content, "c.csv", null_value="NULL") == b'a,b\n"NULL",NULL\n'


async def test_escape_formulas_prefixes_formula_text(files):
    written = await files.write(
        "a,n\n=1+1,-1\n@x,2\n-5,3\n-a,4\n", "out.csv", {"n": "int"}, escape_formulas=True
    )
    assert written == b"a,n\n'=1+1,-1\n'@x,2\n-5,3\n'-a,4\n"


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("out.csv", {"encoding": "ascii"}, "'Zoë, Al' has 'ë'"),
        ("out.csv", {"quote": ""}, "'Zoë, Al' contains ','"),
        ("out.txt", {"widths": {"a": 2, "b": 4}}, "'Zoë, Al' is wider than 4"),
        ("out.txt", {"widths": {"a": 2}}, "'widths' lacks b"),
        ("out.json", {}, ".json files cannot be written"),
        ("out.parquet", {"mode": "append"}, "cannot be appended to"),
    ],
)
async def test_unwritable_value_or_setting_is_rejected(
    files, project_directory, file, settings, expected
):
    assert expected in await files.expect_write_error('a,b\n1,x\n2,"Zoë, Al"\n', file, **settings)
    assert not (project_directory / file).exists()


@pytest.mark.parametrize(
    ("existing", "expected"),
    [
        (b"", b"a,b\n1,x\n"),
        (b"\n", b"\na,b\n1,x\n"),
        (b"a,b\n0,w\n", b"a,b\n0,w\n1,x\n"),
        (b"a,b\n0,w", b"a,b\n0,w\n1,x\n"),
        (b"a,b", b"a,b\n1,x\n"),
        (b"\xef\xbb\xbfB ;A\r\nw;0\r\n", b"\xef\xbb\xbfB ;A\r\nw;0\r\nx;1\r\n"),
        (b"a,b,\n0,w,\n", b"a,b,\n0,w,\n1,x,\n"),
    ],
)
async def test_append_adopts_layout_of_existing_file(files, project_directory, existing, expected):
    project_directory.write("out.csv", existing)
    assert await files.write("a,b\n1,x\n", "out.csv", mode="append") == expected


async def test_append_writes_one_byte_order_mark(files):
    for _ in range(2):
        written = await files.write("a\n1\n", "out.csv", mode="append", encoding="utf-16")
    assert written == "a\n1\n1\n".encode("utf-16")


@pytest.mark.parametrize(
    ("file", "existing", "settings", "expected"),
    [
        ("out.csv", b"a,c\n0,w\n", {}, "its columns are a, c, not a, b"),
        ("out.csv", b"a;b\n0;w\n", {"delimiter": ","}, "its 'delimiter' is ';', not ','"),
        ("out.csv", b"0,w,z\n", {"header": False}, "it has 3 columns, not 2"),
        ("out.csv", b"a,b\n0,\xeb\n", {}, "set 'encoding'"),
        ("out.jsonl", b"[\n", {}, "not a JSON object"),
        ("out.txt", b"b a \n", {"widths": {"a": 2, "b": 2}}, "its header is"),
    ],
)
async def test_append_with_mismatched_layout_leaves_file_unchanged(
    files, project_directory, file, existing, settings, expected
):
    path = project_directory.write(file, existing)
    assert expected in await files.expect_write_error("a,b\n1,x\n", file, mode="append", **settings)
    assert path.read_bytes() == existing


@pytest.mark.parametrize("file", ["out.csv", "out.xlsx", "out.parquet", "out.jsonl"])
@pytest.mark.parametrize("content", [TYPED_ROWS, "n,p,q,d,t,b\n"], ids=["rows", "header"])
async def test_formats_round_trip(files, file, content):
    await files.write(content, file, TYPED)
    assert await files.read(None, file, columns=TYPED) == await files.read(content, columns=TYPED)


@pytest.mark.parametrize("file", ["out.csv", "out.xlsx", "out.parquet", "out.jsonl"])
async def test_file_without_columns_can_be_copied(files, file):
    files.project_directory.write("source.csv", "")
    await files.project_directory.expect_success(f"""
        tasks:
          copy:
            flow:
              source: {{read: {{file: source.csv, allow_empty: true}}}}
              target: {{write: {file}}}
    """)
    assert await files.read(None, file, allow_empty=True) == []


def test_writer_reports_rejected_rows_and_remains_usable(tmp_path):
    path, rows = tmp_path / "out.txt", pa.record_batch({"a": ["x", "long", None, "wide"]})
    with closing(prepare_writer(path, rows.schema, WriteFile(widths={"a": 2}))) as writer:
        writer.open(path)
        with pytest.raises(UnwritableError, match="row 2, column 'a': 'long'") as raised:
            writer.write(rows)
        reasons = raised.value.reasons
        writer.write(rows.filter(reasons.is_null()))
        writer.finish()
    assert reasons.to_pylist() == [None, "'long' is wider than 2", None, "'wide' is wider than 2"]
    assert path.read_text() == "a \nx \n  \n"


async def test_early_year_is_padded_to_four_digits(files):
    written = await files.write(
        "day\n0001-01-01\n", "out.csv", {"day": "date"}, date_format="%Y%m%d"
    )
    assert written == b"day\n00010101\n"


async def test_unquoted_value_cannot_overlap_multicharacter_delimiter(files):
    raised = await files.expect_write_error("a,b\nx|,y\n", "out.csv", delimiter="||", quote="")
    assert "line 2, column a: 'x|'" in raised
