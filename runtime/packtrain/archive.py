"""Zip archives of a project's files: creating them, naming them by content and extracting them."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from packtrain import system
from packtrain.temporary import TemporaryDirectory


def compute_digest(files: Mapping[str, bytes]) -> str:
    """Return a hash of the names, contents and order of `files`. State files store it."""
    listing = [(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def create_archive(files: Mapping[str, bytes]) -> bytes:
    """Return a zip archive of `files`, which maps relative POSIX paths to contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in files.items():
            zip_file.writestr(name, content)
    return buffer.getvalue()


def extract_archive(archive: bytes, target_directory: Path) -> None:
    """Extract the result of `create_archive` as `target_directory`.

    The directory appears atomically, even if several processes extract it at the same time.
    """
    target_directory.parent.mkdir(mode=0o700, exist_ok=True)
    with (
        TemporaryDirectory(target_directory.parent) as staging_directory,
        zipfile.ZipFile(io.BytesIO(archive)) as zip_file,
    ):
        for name in zip_file.namelist():
            system.write_atomically(staging_directory / name, zip_file.read(name))
        try:
            staging_directory.rename(target_directory)
        except OSError:
            if not target_directory.is_dir():  # otherwise another process extracted it first
                raise
