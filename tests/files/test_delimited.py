from decimal import Decimal

import pytest

from packtrain.errors import DefinitionError
from support.project_directory import get_corpus_path

COLUMNS = {"id": "int", "name": "string", "price": "decimal"}
ROWS = [(1, "Zoë", Decimal("12.5")), (2, "Lee, Al", Decimal("3"))]
CLEAN = 'id,name,price\n1,Zoë,12.5\n2,"Lee, Al",3\n'
DIALECT_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed ends": CLEAN.replace("\n", "\r\n", 1),
    "no last end": CLEAN.rstrip(),
    "DOS end of file": CLEAN + "\x1a",
    "semicolons": "id;name;price\n1;Zoë;12,5\n2;Lee, Al;3\n",
    "tabs": "id\tname\tprice\n1\tZoë\t12.5\n2\tLee, Al\t3\n",
    "pipes": "id|name|price\n1|Zoë|12.5\n2|Lee, Al|3\n",
    "sep line": "sep=^\nid^name^price\n1^Zoë^12.5\n2^Lee, Al^3\n",
    "all quoted": '"id","name","price"\n"1","Zoë","12.5"\n"2","Lee, Al","3"\n',
    "spaced": 'id, name, price\n1, Zoë, 12.5\n2, "Lee, Al", 3\n',
    "blank rows": '\nid,name,price\n\n1,Zoë,12.5\n  \n,,\n,,,,\n2,"Lee, Al",3\n,\n\n',
    "title": "Prices, January\n\n" + CLEAN,
    "title with no gap": "Prices\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "export details": "Exported,2027-01-02\nBy,sales\n\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing in rows": 'id,name,price\n1,Zoë,12.5,\n2,"Lee, Al",3,\n',
    "trailing in header": CLEAN.replace("\n", ",,\n", 1),
}


@pytest.mark.parametrize("content", DIALECT_VARIANTS.values(), ids=DIALECT_VARIANTS)
async def test_dialect_variants_yield_same_rows(files, content):
    assert await files.read_tuples(content, columns=COLUMNS) == ROWS
    untyped = await files.read(content)
    assert [list(row) for row in untyped] == [list(COLUMNS)] * 2
    assert [row["name"] for row in untyped] == ["Zoë", "Lee, Al"]


async def test_declared_columns_bind_by_name_and_others_stay_text(files):
    columns = {"id": "int", "total": {"type": "float", "header": "Net Total"}}
    rows = await files.read("code, NET  total ,Country,ID\n007,1.5,NA,4\n", columns=columns)
    assert rows == [{"code": "007", "total": 1.5, "Country": "NA", "id": 4}]


async def test_quotes_distinguish_empty_string_from_null_and_preserve_line_breaks(files):
    content = 'a,b,c\n"",,"x\r\n""y"""\n5" pipe, z ,NULL\n'
    assert await files.read_tuples(content) == [("", None, 'x\r\n"y"'), ('5" pipe', " z ", "NULL")]
    normalized = await files.read_tuples(content, trim=True, null_values=["", "NULL"])
    assert normalized == [(None, None, 'x\r\n"y"'), ('5" pipe', "z", None)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2: a quote is never closed"),
        ('a,b\n1,x\n2,"y\n3,"z"\n', "line 3: a quote is never closed"),
        ('"a,b\n1,x\n', "line 1: a quote is never closed"),
        ('a,b\n1,"say "hi" now"\n', "line 2: text follows a closing quote"),
        ('a,b\n"1\n1",x\n\n2\n', "line 5: the row has 1 field, not 2; set 'short_rows: pad'"),
        ("a,b\n1,x\n2,y,z\n", "line 3: the row has 3 fields, not 2"),
        ("a,b,c\n1,x,9\n2,Lee, Al,\n", "line 3: the row has 4 fields, not 3"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: the row has 3 fields, not 2"),
        ("name\nLee,Al\nKim,Bo\n", "line 2: the row has 2 fields, not 1"),
        ("a,b,\n1,2,\n3,4,5\n", "line 3: the row has 3 fields, not 2"),
        ("a,b,A \n1,2,3\n", "columns 1 and 3 are both named 'A'"),
        ("a,b\n1,x\n2,y\0\n", "line 3: text cannot contain a NUL byte"),
        (b"a,b\r\n1,x\r\n2,Zo\xeb\r\n", "line 3: this is not utf-8 text; set 'encoding'"),
        ("a,b\n1,x\n".encode("utf-16"), "line 1: this is not utf-8 text; set 'encoding'"),
        ("item,qty\nnut,2\nTotal,2\n", "line 3: this looks like a row of totals"),
        ("a;b,c\n1;2,3\n", "may be separated by ',' or ';'; set 'delimiter'"),
        ("Sales,,Costs\nnet,tax,all\n1,2,3\n", "column 2 has no name; set 'skip_rows'"),
    ],
)
async def test_malformed_file_is_rejected_with_location(files, content, expected):
    assert expected in await files.expect_read_error(content)


async def test_missing_column_error_suggests_closest_name(files):
    message = await files.expect_read_error(CLEAN, columns={"prize": "int", "day": "date"})
    assert "unknown column 'prize'; did you mean 'price'? (also missing: day)" in message


async def test_data_above_header_is_not_skipped_as_title(files):
    assert "looks like data" in await files.expect_read_error(
        "1,x\nid,name\n2,y\n", columns={"id": "int"}
    )


async def test_header_with_unnamed_first_column_is_not_skipped_as_title(files):
    assert await files.read(",name\n\nx,Al\n\n") == [{"column_1": "x", "name": "Al"}]


async def test_short_and_long_rows_follow_settings_and_preserve_order(files):
    content = "a,b\n1,x\n2\n3,y,z\n4,w\n"
    truncated = await files.read_tuples(content, short_rows="pad", long_rows="cut")
    assert truncated == [("1", "x"), ("2", None), ("3", "y"), ("4", "w")]
    assert (await files.read_tuples(content, short_rows="pad", long_rows="merge"))[2] == (
        "3",
        "y,z",
    )


async def test_redirected_rows_keep_their_raw_text_line_and_column(files):
    content = 'id,name\n1,"a\nb"\n\nx,c\n3\n4,d,e\n5,f\n'
    valid_rows, rejected_rows = await files.read_with_rejects(content, columns={"id": "int"})
    assert valid_rows == [(1, "a\nb"), (5, "f")]
    assert [
        (row["id"], row["name"], row["error_line"], row["error_column"]) for row in rejected_rows
    ] == [
        ("x", "c", 5, "id"),
        ("3", None, 6, None),
        ("4", "d,e", 7, None),
    ]


async def test_skip_rows_and_skip_footer_drop_rows(files):
    content = 'a "title\nx,y\nitem,qty\nnut,2\nTotal,2\nEnd of report\n\n'
    assert await files.read(content, skip_rows=2, skip_footer=2) == [{"item": "nut", "qty": "2"}]
    assert len(await files.read("item,qty\nnut,2\nTotal,2\n", skip_footer=0)) == 2


async def test_blank_rows_can_be_kept_as_nulls(files):
    assert await files.read_tuples("a\n1\n\n2\n", blank_rows="keep") == [("1",), (None,), ("2",)]


@pytest.mark.parametrize("content", ["id,name,price", "id;name;price\r\n"])
async def test_header_only_file_has_no_rows(files, content):
    assert await files.read(content, columns=COLUMNS) == []
    assert await files.read(content) == []


async def test_columns_can_be_bound_by_position(files):
    columns = {"id": "int", "name": "string"}
    assert await files.read_tuples("1;a\n2;b\n", columns=columns, header=False) == [
        (1, "a"),
        (2, "b"),
    ]
    assert await files.read("x,x\n1,a\n", columns=columns, by_position=True) == [
        {"id": 1, "name": "a"}
    ]
    assert await files.read("1,a\n", header=False) == [{"column_1": "1", "column_2": "a"}]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("a||b\n1||Zoë|\n", {"delimiter": "||"}),
        ('a~|~b\n"1"~|~"Zoë|"\n', {"delimiter": "~|~"}),
        ("a¦b\n1¦Zoë|\n", {"delimiter": "¦"}),
        ("a,b;1,Zoë|;", {"delimiter": ",", "line_end": ";"}),
        ("a|b\n1|'Zoë|'\n", {"quote": "'"}),
        ("a,b\n1,Zoë|\n".encode("cp1252"), {"encoding": 1252}),
        ("a\tb\r\n1\tZoë|\r\n".encode("utf-16"), {"encoding": "utf-16", "delimiter": "tab"}),
    ],
)
async def test_dialect_can_be_configured(files, content, settings):
    assert await files.read(content, **settings) == [{"a": "1", "b": "Zoë|"}]


async def test_explicit_line_end_treats_other_breaks_as_data(files):
    assert await files.read_tuples("a,b\r\n1,x\ny\r\n", line_end="\r\n") == [("1", "x\ny")]


async def test_quotes_can_be_ordinary_text(files):
    assert await files.read_tuples('a,b\n"1,x"\n', quote="") == [('"1', 'x"')]


@pytest.mark.parametrize(
    "record", [b"x" * (17 << 20), b'"' + (b"x" * 999 + b"\n") * 40_000], ids=["line", "quote"]
)
async def test_oversized_record_is_rejected(files, record):
    message = await files.expect_read_error(b"a,b\n1,2\n3," + record + b"\n")
    assert "line 3: the record is longer than the limit of 16 MB" in message


async def test_error_in_later_block_reports_its_line(files):
    start = b"a,b\r\n" + b'1,"x\r\ny"\r\n' * 20_000
    assert "line 40002: this is not utf-8" in await files.expect_read_error(start + b"2,\xff\r\n")
    assert "line 40002, column a" in await files.expect_read_error(
        start + b"z,\r\n", columns={"a": "int"}
    )


async def test_unsupported_format_or_setting_is_rejected_by_name(files):
    assert ".xml files cannot be read" in await files.expect_read_error("a\n", "in.xml")
    assert "'sheet' does not apply to the format csv" in await files.expect_read_error(
        "a\n", sheet="x"
    )
    assert "absent.csv does not exist" in await files.expect_read_error(None, "absent.csv")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"encoding": "klingon"}, "unknown encoding 'klingon'"),
        ({"date_format": "dd/mm/yyyy"}, "expected strftime codes"),
        ({"delimiter": '"'}, "cannot contain the 'quote'"),
        ({"columns": {"a": "object"}}, "cannot have the type object"),
    ],
)
async def test_invalid_settings_raise_definition_error(files, settings, expected):
    with pytest.raises(DefinitionError, match=expected):
        await files.read("a\n", **settings)


async def test_real_country_codes_stay_text(files):
    sources = get_corpus_path("AndreyQC__CrimeStat.SSIS/CrimeStat.Sources")
    rows = await files.read(None, str(next(sources.rglob("ISOcountries.csv"))))
    countries = {row["name"]: row for row in rows}
    assert len(countries) == 249
    assert countries["Namibia"]["alpha-2"] == "NA"
    assert countries["Afghanistan"]["country-code"] == "004"


@pytest.mark.parametrize("rate", ["float", "decimal"])
async def test_real_crime_statistics_load_except_non_integer_counts(files, rate):
    sources = get_corpus_path("AndreyQC__CrimeStat.SSIS/CrimeStat.Sources/CrimeStat.Source.UNCrime")
    columns = {"Country": "string", "Year": "int", "Count": "int", "Rate": rate}
    valid_rows, rejected_rows = [], []
    for path in sources.rglob("*.csv"):
        rows, rejects = await files.read_with_rejects(None, str(path), columns=columns)
        valid_rows += rows
        rejected_rows += rejects
    assert len(valid_rows) + len(rejected_rows) == 7802
    assert len(rejected_rows) == 8
    assert all(row["Country"] == "Greece" and "." in row["Count"] for row in rejected_rows)
    assert ("Africa", "Eastern Africa", "Uganda", 19491, 2003, 73) in valid_rows
