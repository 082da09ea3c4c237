"""Tracking of the side effects that a resume depends on: added rows and session settings."""

import re
from typing import Any

from packtrain.contracts import SessionEffects
from packtrain_sql.script.splitter import Statement

_TABLE = r"""(?P<table>(?:[\w#$.]|"[^"]+"|`[^`]+`|\[[^\]]+\])+)"""
_COMMENTS = re.compile(r"\A(?:\s+|--[^\n]*|/\*.*?\*/)+", re.DOTALL)
_EMPTIES_TABLE = re.compile(rf"(?:DELETE\s+FROM|TRUNCATE(?:\s+TABLE)?)\s+{_TABLE}\s*;?\s*", re.I)
_CLEARS_TABLE = re.compile(
    rf"(?:DELETE\s+FROM|TRUNCATE(?:\s+TABLE)?|DROP\s+TABLE(?:\s+IF\s+EXISTS)?)\s+{_TABLE}", re.I
)
_INSERTS = re.compile(rf"INSERT\s+INTO\s+{_TABLE}", re.I)
_CREATES_TEMPORARY = re.compile(
    r"CREATE\s+(?:OR\s+REPLACE\s+)?(?:GLOBAL\s+|LOCAL\s+)?TEMP(?:ORARY)?\s+(?:TABLE|VIEW)\s+"
    rf"(?:IF\s+NOT\s+EXISTS\s+)?{_TABLE}",
    re.I,
)
_DROPS = re.compile(rf"DROP\s+(?:TABLE|VIEW)\s+(?:IF\s+EXISTS\s+)?{_TABLE}", re.I)

# These match `Statement.code`, which is in upper case and has no comment or quoted text.
_MAY_ADD_ROWS = re.compile(r"\b(INSERT|MERGE|REPLACE INTO|COPY|CALL|EXEC|EXECUTE)\b|^DO\b")
_DEFINES_ROUTINE = re.compile(r"(CREATE|ALTER)\b[\w ]* (TRIGGER|FUNCTION|PROC|PROCEDURE|RULE)\b")
_CALLS_FUNCTION = re.compile(r"SELECT (\* FROM )?[\w.\"]+ ?\((?!.*\bFROM\b)")
_SETTING = re.compile(
    r"(SET(?! (LOCAL|TRANSACTION|CONSTRAINTS)\b| @)|RESET|USE|ATTACH|DETACH|LOAD)\b"
    r"|PRAGMA (?!(\S+\.)?(USER_VERSION|APPLICATION_ID|SCHEMA_VERSION)\b)[\w.]+ ?="
    r"|SELECT (PG_CATALOG\.)?SET_CONFIG\b"
)
_OTHER_WORK = re.compile(
    r"\b(INSERT|UPDATE|DELETE|MERGE|EXEC|EXECUTE|CALL|CREATE|ALTER|DROP|TRUNCATE|INTO)\b"
)
_USE = re.compile(r"(^|; ?)USE\b")


class EffectTracker:
    """Classifies the statements that a session runs.

    With `has_writing_functions`, a query that only calls a function may add rows.

    Each setting change is a list that starts with its kind:

    - `["statement", parts, values]`: a statement that only changes a setting.
    - `["batch", text]`: a batch that selects a database and does other work too.
    - `["create", table]` and `["drop", table]`: a temporary table or view.
    """

    def __init__(self, *, has_writing_functions: bool) -> None:
        self._has_writing_functions = has_writing_functions
        self._has_added_rows = False
        self._emptied_tables: set[str] = set()
        self._loaded_tables: set[str] = set()
        self._cleared_tables: set[str] = set()
        self._setting_changes: list[list[Any]] = []

    def take_effects(self) -> SessionEffects:
        """Return the effects recorded since the previous call, and reset them."""
        effects = SessionEffects(
            self._has_added_rows, self._setting_changes, self._loaded_tables, self._cleared_tables
        )
        self._has_added_rows = False
        self._emptied_tables = set()
        self._loaded_tables = set()
        self._cleared_tables = set()
        self._setting_changes = []
        return effects

    def record_insert(self, table: str) -> None:
        """Record an insert into `table`. It is idempotent if the table was emptied first."""
        self.record_upsert(table)
        if _normalize_name(table) not in self._emptied_tables:
            self._has_added_rows = True

    def record_upsert(self, table: str) -> None:
        """Record an idempotent write to `table`."""
        self._loaded_tables.add(_get_unqualified_name(table))

    def record_statement(self, statement: Statement) -> None:
        """Record the effects of `statement`, as far as its text shows them."""
        code = statement.code
        text = _COMMENTS.sub("", statement.parts[0], count=1)
        has_other_work = _OTHER_WORK.search(code) is not None
        if _SETTING.match(code) and not has_other_work:
            self._setting_changes.append(["statement", [*statement.parts], [*statement.values]])
            return
        if _USE.search(code):
            self._setting_changes.append(["batch", statement.text])
        self._record_table_definition(text)
        if cleared := _CLEARS_TABLE.match(text):
            self._cleared_tables.add(_get_unqualified_name(cleared["table"]))
        if emptied := _EMPTIES_TABLE.fullmatch(text):
            self._emptied_tables.add(_normalize_name(emptied["table"]))
        elif (insert := _INSERTS.match(text)) and len(_MAY_ADD_ROWS.findall(code)) == 1:
            self.record_insert(insert["table"])
        elif _MAY_ADD_ROWS.search(code):
            self._has_added_rows |= not _DEFINES_ROUTINE.match(code)
        elif _CALLS_FUNCTION.match(code):
            self._has_added_rows |= self._has_writing_functions

    def _record_table_definition(self, text: str) -> None:
        if created := _CREATES_TEMPORARY.match(text):
            self._setting_changes.append(["create", created["table"]])
        elif dropped := _DROPS.match(text):
            self._setting_changes.append(["drop", dropped["table"]])


def find_temporary_tables(setting_changes: list[list[Any]]) -> list[str]:
    """Return the temporary tables that `setting_changes` create and do not drop."""
    tables: dict[str, str] = {}
    for kind, name, *_ in setting_changes:
        if kind == "create":
            tables[_normalize_name(name)] = name
        elif kind == "drop":
            tables.pop(_normalize_name(name).removeprefix("temp.").removeprefix("pg_temp."), None)
    return list(tables.values())


def _normalize_name(table: str) -> str:
    return re.sub(r'["`\[\]]', "", table).lower()


def _get_unqualified_name(table: str) -> str:
    return _normalize_name(table).rpartition(".")[2]
