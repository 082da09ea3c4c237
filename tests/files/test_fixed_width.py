import pytest

COLUMNS = {
    "id": {"type": "int", "width": 3},
    "name": {"width": 6},
    "qty": {"type": "int", "width": 4},
}
ROWS = [(1, "Zoë", 12), (22, None, 3456)]
BODY = "  1Zoë     12\n 22      3456\n"
HEADER = "id name  qty \n"


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (HEADER + BODY, {}),
        (
            ("Stock\n\n" + HEADER.upper() + "-- ----- ----\n" + BODY + "\n").replace("\n", "\r\n"),
            {},
        ),
        (BODY, {"header": False}),
        ("anything\n" + BODY, {"by_position": True}),
        (BODY.replace("\n", ""), {"header": False, "line_end": ""}),
        ((BODY + "2 rows\n").encode("cp037"), {"header": False, "encoding": 37, "skip_footer": 1}),
    ],
)
async def test_columns_are_split_by_width(files, content, settings):
    assert await files.read_tuples(content, "in.txt", columns=COLUMNS, **settings) == ROWS


async def test_last_column_without_width_is_ragged(files):
    columns = {"code": {"width": 4}, "note": "string"}
    rows = await files.read_tuples("007 a long note\n008 \n", columns=columns, header=False)
    assert rows == [("007", "a long note"), ("008", None)]
    retained = await files.read_tuples("007  x \n", columns=columns, header=False, trim=False)
    assert retained == [("007 ", " x ")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (BODY, "line 1: '  1Zoë     12' does not have the declared names"),
        (HEADER + "  1Al\n", "line 2: the line is too short"),
        (HEADER + "  1Al      1\n", "line 2: the line is too short"),
        (HEADER + BODY + "  3Al     1234\n", "line 4: the line is longer than the 13"),
        (HEADER + "  1Al\t   12\n", "line 2: the line has a tab"),
        (HEADER + "  xAl      12\n", "line 2, column id"),
    ],
)
async def test_lines_of_wrong_length_are_rejected(files, content, expected):
    assert expected in await files.expect_read_error(content, "in.txt", columns=COLUMNS)


async def test_short_and_long_lines_can_be_padded_or_truncated(files):
    content = HEADER + "  1Al\n  2Bo      12 filler\n"
    rows = await files.read_tuples(content, columns=COLUMNS, short_rows="pad", long_rows="cut")
    assert rows == [(1, "Al", None), (2, "Bo", 12)]


async def test_writer_aligns_numbers_right_and_text_left(files):
    widths = {name: column["width"] for name, column in COLUMNS.items()}
    for content in ("id,name,qty\n1,Zoë,12\n", "id,name,qty\n22,,3456\n"):
        written = await files.write(
            content, "out.txt", {"id": "int", "qty": "int"}, widths=widths, mode="append"
        )
    assert written.decode() == HEADER + BODY
