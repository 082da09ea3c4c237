"""Vectorized, typed and parallel reading and writing must equal the general, sequential code."""

import json
import random
import threading
from contextlib import closing
from datetime import date, datetime
from functools import partial

import pyarrow as pa
import pytest
import xlsxwriter

from packtrain.errors import TaskError
from packtrain_flow.conversion import array_builders, format_inference
from packtrain_flow.files import (
    ReadFile,
    UnwritableError,
    WriteFile,
    json_lines,
    open_reader,
    prepare_writer,
    text_file,
    text_reader,
    text_writers,
)
from packtrain_flow.files.delimited import reader as delimited_reader
from packtrain_flow.files.delimited.field_splitter import FieldSplitter
from packtrain_flow.files.excel import archive, cells, sheet_xml
from packtrain_flow.files.parallel import run_in_order

COLUMNS = {"id": "int", "price": "float", "amount": "decimal(9,2)", "day": "date", "note": "string"}
SETTINGS = [{}, {}, {"null_values": ["7", "2.5"]}, {"skip_footer": 1}, {"zero_for_empty": True}]
SETTINGS += [{"decimal_mark": ","}, {"date_format": "%Y-%d-%m"}]


def run_sequentially(jobs):
    for job in jobs:
        yield job()


@pytest.fixture
def assert_same_reads(monkeypatch):
    """Return a function that reads a file with and without the fast paths."""
    monkeypatch.setattr(text_file, "FIRST_BLOCK_SIZE", 300)
    monkeypatch.setattr(text_file, "BLOCK_SIZE", 300)
    monkeypatch.setattr(array_builders, "_MIN_VECTORIZED_SIZE", 2)

    def assert_same_reads(path, settings, *, compares_raw_text=True):
        actual = read_events(path, settings, compares_raw_text)
        with monkeypatch.context() as patch:
            for module in (text_reader, delimited_reader, json_lines):
                patch.setattr(module, "run_in_order", run_sequentially)
            patch.setattr(array_builders, "_MIN_VECTORIZED_SIZE", 1 << 30)
            patch.setattr(format_inference, "_LEADING_VALUE_COUNT", 0)
            patch.setattr(FieldSplitter, "split_single_lines", lambda *_: None)
            patch.setattr(json_lines.JsonLinesReader, "_parse_with_arrow", lambda *_: None)
            patch.setattr(cells.Column, "get_values", lambda *_: None)
            assert actual == read_events(path, settings, compares_raw_text), settings

    return assert_same_reads


def read_events(path, settings, includes_raw_text):
    events = []
    try:
        reader = open_reader(path, ReadFile(columns=COLUMNS, **settings))
        for rows, lines, rejects in reader.read_chunks():
            events += zip(lines.to_pylist(), map(repr, rows.to_pylist()), strict=True)
            if rejects:
                events += [part.to_pylist() for part in rejects[0 if includes_raw_text else 1 :]]
    except TaskError as error:
        return [*events, str(error)]
    return [*events, reader.skipped_row_count, reader.warnings]


def generate_rows(rng, clean_values, irregular_values):
    """Return 30 rows, in which few values are irregular, so that most blocks are clean."""
    rate = rng.choice([0, 0.01, 0.05])
    return [
        [rng.choice(irregular_values if rng.random() < rate else values) for values in clean_values]
        for _ in range(30)
    ]


def test_delimited_fast_path_matches_general_path(tmp_path, assert_same_reads):
    rng = random.Random(1)
    clean_values = [["7", "-12"], ["2.5", "3", "1.125"], ["1.25", ""], ["2024-02-03"]]
    clean_values.append(["a", '"b,c"', "é"])
    irregular_values = ['"x\ny"', '"open', "0x10", '"1,5"', "a,b", "\n", "3/4/2024", "13/4/2024"]
    irregular_values += ["\0", " 1 ", "\r", "nan", "\n" + ",".join(COLUMNS) + "\n"]
    path = tmp_path / "a.csv"
    for _ in range(40):
        rows = [COLUMNS, *generate_rows(rng, clean_values, irregular_values)]
        path.write_bytes(rng.choice(["\n", "\r\n"]).join(map(",".join, rows)).encode())
        assert_same_reads(path, rng.choice([*SETTINGS, {"lenient": True}]))


def test_typed_json_values_match_their_text(tmp_path, assert_same_reads):
    rng = random.Random(2)
    clean_values = [[7, -(2**63), None], [2.5, 3, 1e-9, 1.5e300], [1.25, 4, None], ["2024-02-03"]]
    clean_values.append(["a", 'é"', None])
    irregular_values = [float("nan"), float("inf"), -0.0, 2**63, 1.125, "1,5", "x", True, [1], "\0"]
    path = tmp_path / "a.jsonl"
    for _ in range(25):
        rows = generate_rows(rng, clean_values, irregular_values)
        lines = (json.dumps(dict(zip(COLUMNS, row, strict=True))) for row in rows)
        path.write_text("\n".join(lines))
        # Arrow does not retain the notation of a number, such as the zero in 1e-09.
        assert_same_reads(path, rng.choice(SETTINGS), compares_raw_text=False)


def write_workbook(path, rows):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)


def test_typed_excel_columns_match_their_text(tmp_path, assert_same_reads):
    rng = random.Random(3)
    clean_values = [[7, -12, 10**15 - 1, None], [2.5, 0, 0.1 + 0.2, 1e-6, 1e10 - 0.5, None]]
    clean_values += [[1.25, 1.125, None], [date(2024, 2, 3), None], ["a", None]]
    irregular_values = [10**15, 1.5, 1e-7, 1e10, "2,5", "x", True, datetime(2024, 2, 3, 4)]
    path = tmp_path / "a.xlsx"
    for _ in range(30):
        rows = [list(COLUMNS), *generate_rows(rng, clean_values, irregular_values)]
        rows.append(rng.choice([[], list(COLUMNS), ["Total", 5], [None, 5]]))
        write_workbook(path, rows)
        assert_same_reads(path, rng.choice([*SETTINGS, {"lenient": True}]))


def test_excel_range_has_the_shared_strings_of_its_last_row(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MIN_SAMPLE_SIZE", 100)
    notes = [f"note {index} " * 20 for index in range(100)]
    write_workbook(tmp_path / "a.xlsx", [["note"], *zip(notes)])
    chunks = open_reader(tmp_path / "a.xlsx", ReadFile(range="A1:A6")).read_chunks()
    assert [note for chunk in chunks for note in chunk.rows["note"].to_pylist()] == notes[:5]


@pytest.mark.parametrize("columns", [["AA", "AB"], ["AZ", "BA"], ["ZZ", "AAA"], ["BCD", "BDA"]])
def test_sheet_extent_grows_in_a_later_chunk(tmp_path, monkeypatch, columns):
    scanner = sheet_xml.SheetScanner(tmp_path, range(1, 9), range(9))
    scanner.scan_chunk(f'<c r="{columns[0]}1"><v>1</v></c>'.encode())
    width = sheet_xml.parse_column_letters(columns[0])
    monkeypatch.setattr(sheet_xml, "MAX_CELLS", 2 * width)
    scanner.scan_chunk(b'<c r="A2"><v>1</v></c><c r="XFD2" s="1"/>')
    with pytest.raises(TaskError, match="the sheet spans 2 rows"):
        scanner.scan_chunk(f'<c r="{columns[1]}2" s="1"><v>1</v></c>'.encode())


def test_write_error_in_a_later_slice_names_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_writers, "_SLICE_ROWS", 3)
    rows = pa.record_batch({"note": [*"abcdefg", "\0", *"hijkl"]})
    path = tmp_path / "a.csv"
    with closing(prepare_writer(path, rows.schema, WriteFile())) as writer:
        writer.open(path)
        with pytest.raises(UnwritableError, match="row 8, column 'note'"):
            writer.write(rows)
    assert path.read_text().split() == ["note", *"abcdef"]


def test_run_in_order_raises_an_iteration_error_after_earlier_results():
    def generate_jobs():
        yield from (partial(int, number) for number in range(9))
        raise KeyError

    results = run_in_order(generate_jobs())
    assert [next(results) for _ in range(9)] == list(range(9))
    with pytest.raises(KeyError):
        next(results)


def test_run_in_order_reads_ahead_boundedly_and_leaves_no_thread():
    numbers = iter(range(1000))
    with closing(run_in_order(threading.current_thread for _ in numbers)) as results:
        thread = next(results)
    assert next(numbers) < 10
    assert not thread.is_alive()
