"""Databases that are accessed through an ODBC driver, including SQL Server."""

from packtrain_sql.odbc.settings import Odbc, SqlServer

__all__ = ["Odbc", "SqlServer"]
