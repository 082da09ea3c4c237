import json
from io import BytesIO

import openpyxl
import pytest

BLANK_CONTENTS = [b"", b"\xef\xbb\xbf", b"\n\r\n", b"\xef\xbb\xbf  \n"]
FIXED = {"columns": {"id": {"type": "int", "width": 4}}}
HEADERLESS_SOURCES = [
    {"file": "in.csv", "header": False},
    {"file": "in.txt", "header": False, **FIXED},
    {"file": "in.jsonl"},
]
TABLE = {"connection": "dw", "table": "orders"}


def build_package(read, write):
    steps = {
        "source": {"read": {"columns": {"id": "int"}} | read},
        "positive": {"filter": "id > 0"},
        "target": {"write": write},
    }
    return json.dumps(
        {"connections": {"dw": "sqlite:///dw.db"}, "tasks": {"load": {"flow": steps}}}
    )


@pytest.fixture
def project(project_directory):
    project_directory.run_sql("CREATE TABLE orders AS SELECT 7 AS id")
    project_directory.write("out.csv", "id\n7\n")
    return project_directory


@pytest.mark.parametrize("content", BLANK_CONTENTS)
@pytest.mark.parametrize(("file", "settings"), [("in.csv", {}), ("in.txt", FIXED)])
async def test_missing_header_is_an_error_unless_allowed(files, content, file, settings):
    assert f"{file} is empty: it has no header" in await files.expect_read_error(
        content, file, **settings
    )
    assert await files.read(content, file, allow_empty=True, **settings) == []


async def test_header_missing_below_skipped_rows_is_an_error(files):
    assert "it has no header" in await files.expect_read_error("Orders for January\n", skip_rows=1)


@pytest.mark.parametrize("file", ["in.xlsx", "in.xls", "in.parquet"])
async def test_zero_byte_binary_file_is_an_error_unless_allowed(files, file):
    assert f"{file} is empty: it has 0 bytes" in await files.expect_read_error(b"", file)
    assert await files.read(b"", file, allow_empty=True, columns={"id": "int"}) == []


async def test_blank_sheet_is_an_error_unless_allowed(files):
    openpyxl.Workbook().save(buffer := BytesIO())
    assert "in.xlsx is empty" in await files.expect_read_error(buffer.getvalue(), "in.xlsx")
    assert await files.read(None, "in.xlsx", allow_empty=True) == []


@pytest.mark.parametrize("content", [BLANK_CONTENTS[0], BLANK_CONTENTS[-1]])
@pytest.mark.parametrize("read", HEADERLESS_SOURCES)
async def test_empty_headerless_file_never_replaces_target(project, read, content):
    project.write(read["file"], content)
    for write in (TABLE | {"mode": "replace"}, {"file": "out.csv"}):
        assert f"{read['file']} is empty" in await project.expect_failure(
            build_package(read, write)
        )
    for write in (TABLE, {"file": "out.csv", "mode": "append"}):
        await project.expect_success(build_package(read, write))
    assert project.run_sql("SELECT id FROM orders") == [(7,)]
    assert project.read("out.csv") == "id\n7\n"


@pytest.mark.parametrize(
    ("read", "content"),
    [({"file": "in.csv"}, "id\n"), ({"file": "in.jsonl", "allow_empty": True}, "")],
)
async def test_legitimately_empty_file_replaces_table(project, read, content):
    project.write(read["file"], content)
    await project.expect_success(build_package(read, TABLE | {"mode": "replace"}))
    assert project.run_sql("SELECT id FROM orders") == []


async def test_lenient_empty_file_follows_ssis_but_never_replaces_table(project):
    project.write("in.csv", "")
    read = {"file": "in.csv", "lenient": True}
    await project.expect_success(build_package(read, {"file": "out.csv"}))
    assert project.read("out.csv") == "id\n"
    assert "in.csv is empty" in await project.expect_failure(
        build_package(read, TABLE | {"mode": "replace"})
    )
    assert project.run_sql("SELECT id FROM orders") == [(7,)]
