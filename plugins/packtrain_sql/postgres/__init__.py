"""PostgreSQL servers."""

from packtrain_sql.postgres.settings import Postgres

__all__ = ["Postgres"]
