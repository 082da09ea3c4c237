"""The `maintenance` task."""

import glob
import time
from pathlib import Path
from typing import Self, cast

from pydantic import Field, field_validator, model_validator

from packtrain import Context, TaskError, TaskType
from packtrain.model import Duration, Text
from packtrain_sql.connection import get_database
from packtrain_sql.errors import CorruptDatabaseError
from packtrain_sql.session.maintenance import READ_ONLY_ACTIONS, MaintainableSession

_ACTIONS = (*READ_ONLY_ACTIONS, "reindex", "update_statistics", "shrink", "clean_up")
_ACTION_BY_REQUIRED_KEY = {"to": "back_up", "older_than": "clean_up"}
_WILDCARDS = ("*", "?")
_MIN_AGE_SECONDS = 3600
_MAX_REPORTED_ERRORS = 10


class Maintenance(TaskType):
    """Backs up, checks or tunes the database of a connection, or deletes old backups."""

    back_up: str | None = None
    to: Text | None = None
    check_integrity: str | None = None
    reindex: str | None = None
    update_statistics: str | None = None
    shrink: str | None = None
    clean_up: Text | None = None
    older_than: Duration | None = None
    keep: int = Field(1, ge=1)

    @field_validator("older_than")
    @classmethod
    def _validate_age(cls, age: float | None) -> float | None:
        if age is not None and age < _MIN_AGE_SECONDS:
            raise ValueError("expected at least 1h, such as 14d; 14 is seconds, and 6m is minutes")
        return age

    @field_validator("clean_up")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        path = Path(pattern)
        has_wildcard_directory = any(wildcard in str(path.parent) for wildcard in _WILDCARDS)
        if has_wildcard_directory or not path.name.strip("*?."):
            raise ValueError("expected a directory and part of a name, as in backups/dw_*.db")
        return pattern

    @model_validator(mode="after")
    def _validate_single_action(self) -> Self:
        if sum(getattr(self, action) is not None for action in _ACTIONS) != 1:
            raise ValueError(f"expected exactly one of {', '.join(_ACTIONS)}")
        for key, action in _ACTION_BY_REQUIRED_KEY.items():
            has_key = getattr(self, key) is not None
            if has_key != (self._action == action):
                raise ValueError(f"'{action}' and '{key}' go together")
        if self.keep > 1 and not self.clean_up:
            raise ValueError("'keep' goes with 'clean_up'")
        return self

    @property
    def _action(self) -> str:
        return next(action for action in _ACTIONS if getattr(self, action) is not None)

    async def check(self, ctx: Context) -> None:
        if self.clean_up:
            _ensure_no_project_file_matches(ctx.locate(self.clean_up), ctx.folder)
            return
        backup_file = None
        if self.to:
            backup_file = ctx.locate(self.to).resolve()
            if backup_file.is_dir():
                raise TaskError(f"{backup_file} is a directory; 'to' names the backup's file")
        session = await self._get_session(ctx)
        await session.check_maintenance(self._action, backup_file)

    async def run(self, ctx: Context) -> None:
        if self.clean_up:
            await ctx.in_thread(self._delete_old_backups, ctx.locate(self.clean_up), ctx)
        elif self.to:
            staged_file = await ctx.stage_file(self.to)
            staged_file.chmod(0o600)
            session = await self._get_session(ctx)
            await session.back_up(staged_file)
        elif self.check_integrity:
            await self._run_integrity_check(ctx)
        else:
            session = await self._get_session(ctx)
            await session.run_maintenance(self._action)

    async def _run_integrity_check(self, ctx: Context) -> None:
        try:
            session = await self._get_session(ctx)
            messages = await session.find_corruption()
        except CorruptDatabaseError as error:
            messages = [str(error)]
        if messages:
            details = "; ".join(messages[:_MAX_REPORTED_ERRORS])
            raise TaskError(f"'{self.check_integrity}' is damaged: {details}")

    async def _get_session(self, ctx: Context) -> MaintainableSession:
        """Return the task's session, which remains open until the task ends."""
        connection_name = getattr(self, self._action)
        writes = self._action not in READ_ONLY_ACTIONS
        await get_database(ctx, connection_name)
        async with ctx.connection(connection_name, writes=writes, autocommit=True) as session:
            return cast(MaintainableSession, session)

    def _delete_old_backups(self, pattern: Path, ctx: Context) -> None:
        """Delete the matches of `pattern` older than `older_than`, except the newest `keep`."""
        names = glob.glob(pattern.name.replace("[", "[[]"), root_dir=pattern.parent)  # noqa: PTH207
        files = [pattern.parent / name for name in names]
        stats = {file: file.stat() for file in files if file.is_file() and not file.is_symlink()}
        if not stats:
            ctx.log.warning(f"no file matches {pattern}")
        # An empty file is not a valid backup, so it sorts before every other file.
        oldest_first = sorted(
            stats, key=lambda file: (stats[file].st_size > 0, stats[file].st_mtime)
        )
        cutoff_time = time.time() - (self.older_than or 0)
        for file in oldest_first[: -self.keep]:
            if stats[file].st_mtime < cutoff_time and not ctx.cancelled:
                try:
                    file.unlink(missing_ok=True)
                except OSError as error:
                    raise TaskError(f"cannot delete {file}: {error.strerror}") from None
                ctx.log.info(f"deleted {file}")


def _ensure_no_project_file_matches(pattern: Path, project_directory: Path) -> None:
    if not pattern.name.startswith(_WILDCARDS):
        return
    if pattern.parent.resolve() == project_directory.resolve():
        raise TaskError(
            f"'{pattern.name}' could match the project's own files; "
            "store backups in a subdirectory, or start the pattern with a literal prefix"
        )
