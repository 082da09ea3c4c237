"""SQLite files."""

from packtrain_sql.session.embedded import EmbeddedDatabase
from packtrain_sql.sqlite.session import SqliteSession


class Sqlite(EmbeddedDatabase):
    """A SQLite file: `sqlite:///relative.db` or `sqlite:////absolute.db`."""

    session_class = SqliteSession
    is_fully_transactional = True
