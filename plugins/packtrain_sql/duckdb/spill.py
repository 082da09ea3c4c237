"""Removing the spill files that a killed process left beside a DuckDB database.

Spill stays in DuckDB's default directory, `<database>.tmp`. That disk is sized for the data, while
the system's temporary directory may be in memory, and all connections of a process to one file,
including a host application's, must have the same configuration.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from packtrain import system

_SPILL_FILE_NAME = re.compile(r"duckdb_temp_(?P<process_id>\d+)_\d+_.+")


def remove_orphaned_spill_files(database_file: Path) -> None:
    """Remove other processes' spill files, and their directory if it is then empty.

    The caller must have `database_file` open for writing, so that no other process is using it.
    """
    directory = Path(f"{database_file}.tmp")
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            # No session of this process may start to spill while another removes the directory.
            system.lock(descriptor, wait=True)
            orphaned_files = list(filter(_is_orphaned, directory.iterdir()))
            for file in orphaned_files:
                file.unlink()
            if orphaned_files:
                directory.rmdir()
        finally:
            os.close(descriptor)


def _is_orphaned(file: Path) -> bool:
    match = _SPILL_FILE_NAME.fullmatch(file.name)
    return match is not None and int(match["process_id"]) != os.getpid()
