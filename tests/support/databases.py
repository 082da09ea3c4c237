"""Database fixtures. `database` is parametrized over every kind, and is empty for each test."""

import os
import pwd
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from urllib.parse import quote

import pytest
lazy import duckdb
lazy import psycopg

from packtrain import system
lazy from packtrain_sql.duckdb import CONFIG

ODBC_DRIVER = "PostgreSQL Unicode"


@dataclass(frozen=True)
class Database:
    kind: str
    url: str
    connect: Callable

    def run_sql(self, query):
        """Run one statement on a connection of its own, and return its rows."""
        with closing(self.connect()) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []


class NoPostgresError(Exception):
    pass


def find_postgres_bin_directory():
    """Return the directory of the PostgreSQL executables, or raise `NoPostgresError`."""
    initdb = shutil.which("initdb")
    on_path = [Path(initdb).resolve().parent] if initdb else []
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    for directory in (*on_path, *packaged):
        if (directory / "postgres").exists():
            return directory
    raise NoPostgresError("no PostgreSQL server is on the PATH or in /usr/lib/postgresql")


class PostgresServer:
    def __init__(self, port, directory):
        self.port = port
        self.data_directory = directory
        self._database_numbers = count(1)

    def get_url(self, name="postgres", user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{name}"

    def connect(self, name="postgres"):
        return psycopg.connect(self.get_url(name), autocommit=True)

    def create_database(self):
        name = f"test_{next(self._database_numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name


@contextmanager
def postgres_server(*, durable=True):
    """Run a temporary server on loopback. Every user except `postgres` needs a password."""
    bin_directory = find_postgres_bin_directory()
    with tempfile.TemporaryDirectory(prefix="packtrain-postgres-") as directory:
        user = _prepare_server_user(directory)
        initdb_options = [
            "-D",
            directory,
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "-N",
        ]
        subprocess.run(
            [bin_directory / "initdb", *initdb_options], check=True, capture_output=True, **user
        )
        Path(directory, "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )
        port = _find_free_port()
        options = ["-D", directory, "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        options += ["-c", "timezone=UTC", "-c", "log_min_messages=log"]
        if not durable:
            options += ["-c", "fsync=off", "-c", "full_page_writes=off"]
        command = [bin_directory / "postgres", *options]
        with _run_server(command, directory, user, b"ready to accept connections"):
            yield PostgresServer(port, Path(directory))


@contextmanager
def run_pgbouncer(executable, server):
    """Yield the port of a transaction pooler that has one connection per database of `server`."""
    with tempfile.TemporaryDirectory(prefix="packtrain-pgbouncer-") as directory:
        port = _find_free_port()
        Path(directory, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        user = _prepare_server_user(directory)
        with _run_server([executable, "pgbouncer.ini"], directory, user, b"process up"):
            yield port


def _prepare_server_user(directory):
    """Return the `Popen` options for a server in `directory`, which cannot run as root."""
    user = {"cwd": directory}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    return user


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _run_server(command, directory, user, ready_message):
    log_file = Path(directory, "server.log")
    with (
        log_file.open("wb") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **user
        ) as server,
        system.start_watchdog(server.pid),
    ):
        try:
            while ready_message not in log_file.read_bytes():
                try:
                    server.wait(0.02)
                except subprocess.TimeoutExpired:
                    continue
                raise RuntimeError(f"{command[0]} did not start: {log_file.read_text()}")
            yield
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    try:
        find_postgres_bin_directory()
    except NoPostgresError as reason:
        pytest.skip(str(reason))
    with postgres_server(durable=False) as server:
        yield server


@pytest.fixture
def sqlite_database(tmp_path):
    file = tmp_path / "database.db"
    return Database(
        "sqlite", f"sqlite:///{file}", lambda: sqlite3.connect(file, isolation_level=None)
    )


@pytest.fixture
def duckdb_database(tmp_path):
    """Its `run_sql` can share the file only with a run in this process."""
    file = tmp_path / "database.duckdb"
    return Database(
        "duckdb", f"duckdb:///{file}", lambda: duckdb.connect(file, config=dict(CONFIG))
    )


@pytest.fixture
def postgres_database(postgres):
    name = postgres.create_database()
    yield Database("postgresql", postgres.get_url(name), lambda: postgres.connect(name))
    with postgres.connect() as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def pooled_database(postgres, postgres_database):
    """`postgres_database` behind PgBouncer, where all clients share one server connection."""
    executable = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not executable:
        pytest.skip("PgBouncer is not installed")
    with run_pgbouncer(executable, postgres) as port:
        url = postgres_database.url.replace(f":{postgres.port}/", f":{port}/")
        yield Database("postgresql", url, lambda: psycopg.connect(url, autocommit=True))


@pytest.fixture
def odbc_database(postgres, postgres_database):
    if ODBC_DRIVER not in pytest.importorskip("pyodbc").drivers():
        pytest.skip(f"the ODBC driver '{ODBC_DRIVER}' is not installed")
    name = postgres_database.url.rpartition("/")[2]
    attributes = f"Server=127.0.0.1&Port={postgres.port}&Database={name}&BoolsAsChar=0"
    url = f"odbc://postgres@?Driver={quote(ODBC_DRIVER)}&{attributes}"
    return Database("odbc", url, postgres_database.connect)


@pytest.fixture(params=["sqlite", "postgresql", "duckdb", "odbc"])
def database(request):
    return request.getfixturevalue(f"{request.param.replace('postgresql', 'postgres')}_database")
