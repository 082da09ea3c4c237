"""Identification of the one database, of those attached, to which a DuckDB transaction writes.

DuckDB reports it only in the error that aborts the transaction, so it is read from the SQL.
"""

import re
from collections.abc import Iterable

from packtrain_sql.dialect import Dialect
from packtrain_sql.script.splitter import Statement

_COMMENT = re.compile(r"""('[^']*')|("[^"]*")|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_NAME = r'(?:\w+|"(?:[^"]|"")+")'
_TARGET = re.compile(
    r"\b(?:INTO|UPDATE|DELETE\s+FROM|TRUNCATE(?:\s+TABLE)?|^\s*COPY(?:\s+FROM\s+DATABASE\s+\S+\s+TO)?"
    r"|INDEX\b.*?\bON|TABLE|VIEW|SEQUENCE|SCHEMA|TYPE|MACRO|FUNCTION|COLUMN)"
    rf"\s+(?:IF\s+(?:NOT\s+)?EXISTS\s+)?(?P<name>{_NAME}(?:\s*\.\s*{_NAME}){{0,2}})",
    re.IGNORECASE | re.DOTALL,
)
_WRITES_NO_DATABASE = re.compile(
    r"CREATE (OR REPLACE )?TEMP|COPY (?!FROM DATABASE)(?!\S* ?(\(.*\) )?FROM)"
)


def find_write_target(statement: Statement) -> str | None:
    """Return the name, as in the SQL, of the object that `statement` changes, if there is one."""
    if _WRITES_NO_DATABASE.match(statement.code):
        return None
    text = _COMMENT.sub(lambda match: match[2] or " ", statement.text)
    match = _TARGET.search(text)
    if match and statement.code.startswith("COPY FROM DATABASE"):
        return f"{match['name']}.main"
    return match["name"] if match else None


def find_written_database(
    dialect: Dialect, targets: Iterable[tuple[str, str]], databases: Iterable[str]
) -> str | None:
    """Return the one of `databases` that contains `targets`.

    Each target is a name from `find_write_target`, and the default database at that time.
    """
    names = {database.lower(): database for database in databases}
    default_database = None
    for target, current_database in targets:
        qualifier, *other_parts = dialect.split_table_name(target)
        if other_parts and qualifier.lower() in names:
            return names[qualifier.lower()]
        default_database = default_database or names.get(current_database.lower())
    return default_database
