import pytest
lazy import pyarrow as pa

from packtrain import Package, Task


@pytest.fixture
def run_in_session(runtime):
    """Call `use_session(session)` in a task, and return its result or raise its error."""

    async def run_in_session(database, use_session, *, settings=None, **connection_options):
        results = []

        async def run_task(ctx):
            try:
                async with ctx.connection("dw", **connection_options) as session:
                    results.append(await use_session(session))
            except Exception as error:
                results.append(error)
                raise

        connections = {"dw": {"url": database.url, **(settings or {})}}
        package = Package(name="test", connections=connections, tasks={"work": Task(run_task)})
        result = await runtime.run(package)
        if results and isinstance(results[0], Exception):
            raise results[0]
        result.raise_for_status()
        return results[0]

    return run_in_session


@pytest.fixture
def read_table():
    """Read a query through a cursor. Each batch must have the schema from `query_schema`."""

    async def read_table(session, query, parameters=(), batch_size=1000):
        schema = await session.query_schema(query, parameters)
        cursor = await session.open_cursor(query, parameters)
        batches = []
        while (batch := await session.fetch(cursor, batch_size)) is not None:
            assert 0 < len(batch) <= batch_size
            batches.append(batch)
        await session.close_cursor(cursor)
        return pa.Table.from_batches(batches, schema)

    return read_table
