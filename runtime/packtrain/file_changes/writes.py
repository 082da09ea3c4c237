"""Changes that write the content of a staged file to a target."""

import os
from dataclasses import dataclass
from pathlib import Path
lazy from pkgutil import resolve_name

from packtrain.file_changes.base import FileChange
from packtrain.file_changes.write_ahead import WriteAheadRecord, replace_file


@dataclass(eq=False, slots=True)
class Replace(FileChange):
    """Replace `target` with the file `staged`."""

    type_name = "replace"

    staged: str
    target: str

    @property
    def written_path(self) -> str:
        return self.target

    def prepare(self) -> None:
        _sync_file(self.staged)

    def commit(self) -> None:
        staged = Path(self.staged)
        target = Path(self.target)
        if not staged.exists():
            return
        record = WriteAheadRecord(target)
        if record.is_incomplete:  # complete it first, or it would be applied to the new file
            with record.acquire():
                pass
        replace_file(staged, target)


@dataclass(eq=False, slots=True)
class Append(FileChange):
    """Append the file `staged` to `target`.

    Its first `header_size` bytes are left out unless `target` is empty. `is_first` is true if
    `target` was empty at staging, so that nothing has compared their headers.
    """

    type_name = "append"

    staged: str
    target: str
    header_size: int
    is_first: bool

    @property
    def written_path(self) -> str:
        return self.target

    def prepare(self) -> None:
        _sync_file(self.staged)
        if Path(self.target).exists():
            Path(self.target).open("r+b").close()

    def commit(self) -> None:
        staged = Path(self.staged)
        record = WriteAheadRecord(Path(self.target))
        if staged.parent.exists():
            with record.acquire():
                if staged.exists():
                    record.append(staged, self.header_size)


@dataclass(eq=False)
class Merge(FileChange):
    """Append the files `parts` to `target`, whose format must be rewritten to add rows.

    `function` is the `module:name` of a function of `(base, part, output)`, which writes the rows
    of `base`, or of no file if that is None, and of `part` to `output`.
    """

    type_name = "merge"

    parts: list[str]
    target: str
    function: str

    def __post_init__(self) -> None:
        self._prepared_base_identity: tuple[int, ...] | None = None

    @property
    def written_path(self) -> str:
        return self.target

    @staticmethod
    def get_output_paths(part: str) -> tuple[str, str]:
        """Return the temporary files of a merge whose first part is `part`."""
        return f"{part}.merged", f"{part}.merging"

    def prepare(self) -> None:
        for part in self.parts:
            _sync_file(part)
        self._write_merged_file()

    def commit(self) -> None:
        first_part = Path(self.parts[0])
        if not first_part.parent.exists():
            return
        with WriteAheadRecord(Path(self.target)).acquire() as record:
            if not first_part.exists():
                return
            if self._prepared_base_identity != self._get_base_identity():
                self._write_merged_file()
            merged, _ = self.get_output_paths(self.parts[0])
            record.replace(Path(merged), self.parts)

    def _get_base_identity(self) -> tuple[int, ...]:
        """Return a value that changes when the target does. It is empty for no content."""
        target = Path(self.target)
        if not target.exists() or not target.stat().st_size:
            return ()
        status = target.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _write_merged_file(self) -> None:
        merge = resolve_name(self.function)
        merged, output = map(Path, self.get_output_paths(self.parts[0]))
        base_identity = self._get_base_identity()
        base = Path(self.target) if base_identity else None
        for part in self.parts:
            merge(base, Path(part), output)
            base = output.replace(merged)
        _sync_file(str(merged))
        self._prepared_base_identity = base_identity


def _sync_file(path: str) -> None:
    with Path(path).open("r+b") as stream:
        os.fsync(stream.fileno())
