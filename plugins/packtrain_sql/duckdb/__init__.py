"""DuckDB files."""

from packtrain_sql.duckdb.session import CONFIG, DuckDbSession
from packtrain_sql.session.embedded import EmbeddedDatabase

__all__ = ["CONFIG", "DuckDb"]


class DuckDb(EmbeddedDatabase):
    """A DuckDB file: `duckdb:///relative.duckdb` or `duckdb:////absolute.duckdb`."""

    session_class = DuckDbSession
