"""Backups with `pg_dump`, and integrity checks with the `amcheck` extension."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psycopg.conninfo import make_conninfo
lazy import anyio

from packtrain import NotFoundError, system
from packtrain_sql.errors import DatabaseError
from packtrain_sql.session.interface import SqlSession

_VERIFY_TABLES = """
    SELECT c.oid::regclass || ', block ' || corruption.blkno || ': ' || corruption.msg
    FROM pg_class c, LATERAL {0}.verify_heapam(c.oid) corruption
    WHERE c.relkind IN ('r', 'm', 't') AND c.relpersistence <> 't' LIMIT 10
"""
_VERIFY_INDEXES = """
    SELECT {0}.bt_index_check(c.oid, true)
    FROM pg_class c JOIN pg_index i ON i.indexrelid = c.oid JOIN pg_am a ON a.oid = c.relam
    WHERE a.amname = 'btree' AND c.relkind = 'i' AND c.relpersistence <> 't' AND i.indisvalid
"""


async def get_amcheck_schema(session: SqlSession) -> str:
    """Return the schema in which `amcheck` is installed, or raise `NotFoundError`."""
    query = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'amcheck'"
    result = await session.execute(query)
    if not result.values:
        raise NotFoundError(
            "check_integrity needs PostgreSQL's amcheck; run CREATE EXTENSION amcheck once"
        )
    return str(result.values[0][0])


async def run_amcheck(session: SqlSession) -> list[str]:
    """Return a message for each corrupt table block. A corrupt index raises an error."""
    schema = await get_amcheck_schema(session)
    result = await session.execute(_VERIFY_TABLES.format(schema))
    messages = [row[0] for row in result.values]
    if not messages:
        await session.execute(_VERIFY_INDEXES.format(schema))
    return messages


def find_pg_dump(options: Mapping[str, Any]) -> str:
    """Return the path of `pg_dump`. Raise `DatabaseError` if it cannot be run with `options`."""
    if "sslpassword" in options:
        raise DatabaseError("pg_dump would show 'sslpassword' to other users; use a service file")
    program = shutil.which("pg_dump")
    if not program:
        raise DatabaseError("back_up needs pg_dump on the PATH; install PostgreSQL's client")
    return program


async def run_pg_dump(options: Mapping[str, Any], file: Path) -> None:
    """Dump the database of the libpq `options` to `file`, in the custom format."""
    public_options = dict(options)
    environment = dict(os.environ)
    if "password" in public_options:  # other users can read the command line
        environment["PGPASSWORD"] = public_options.pop("password")
    arguments = ["--format=custom", "--no-password", f"--dbname={make_conninfo(**public_options)}"]
    async with await anyio.open_process(
        [find_pg_dump(options), *arguments, f"--file={file}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
    ) as process:
        assert process.stderr
        with system.start_watchdog(process.pid):
            try:
                stderr = b"".join([chunk async for chunk in process.stderr])
            except BaseException:
                process.terminate()
                raise
            exit_code = await process.wait()
    if exit_code:
        text = " ".join(stderr.decode(errors="replace").split())
        raise DatabaseError(f"pg_dump {system.describe_exit(exit_code)}: {text}")
