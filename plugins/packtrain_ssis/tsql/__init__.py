"""Translation of T-SQL for SQLite and PostgreSQL.

`parser` turns text into a `Script`. `translator` turns each of its statements into SQL, using a
`SqlDialect` from `dialects`. `execution` interprets the script's control flow and sends that SQL
to the database. All of them share `schema` (tables and columns) and `types`.
"""

from packtrain_sql.errors import DatabaseError
lazy from packtrain_ssis.tsql.dialects.postgres import PostgresDialect
lazy from packtrain_ssis.tsql.dialects.sqlite import SqliteDialect
lazy from packtrain_ssis.tsql.translator.script_validation import load_script


def refusal_of(sql: str, dialect: str) -> str | None:
    """Return the reason why `sql` cannot be translated for `dialect`, or None if it can.

    `dialect` is "sqlite" or "postgresql". No database is queried, so a missing column, or an
    unsupported conversion of a column, is reported only when the statement runs.
    """
    dialect_class = SqliteDialect if dialect == "sqlite" else PostgresDialect
    try:
        load_script(sql, dialect_class)
    except DatabaseError as error:
        return str(error)
    return None
