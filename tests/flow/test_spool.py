"""The spool that database cursors and flow steps share."""

from contextlib import closing

import pyarrow as pa
import pytest

from packtrain_sql.arrow.spool import Spool


@pytest.fixture(params=[0, 50, 1 << 20], ids=["file", "spilled later", "memory"])
def spool(request):
    with closing(Spool(max_memory_bytes=request.param)) as spool:
        for start, stop in [(0, 4), (4, 4), (4, 9), (9, 10)]:
            spool.add(pa.record_batch({"n": pa.arange(start, stop)}))
        yield spool


def test_spool_take_returns_batches_of_max_rows(spool):
    batches = [spool.take(3)["n"].to_pylist() for _ in range(4)]
    assert batches == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    assert spool.take(3) is None
    assert spool.take(3) is None


def test_spool_can_be_read_repeatedly(spool):
    assert spool.row_count == 10
    for _ in range(2):
        assert spool.open_reader().read_all()["n"].to_pylist() == list(range(10))


def test_spool_without_rows_is_empty():
    schema = pa.schema({"n": pa.int64()})
    assert Spool().take(3) is None
    assert Spool(schema).open_reader().read_all() == schema.empty_table()
