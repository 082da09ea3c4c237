"""Access to the files of an SSIS project, in a directory or an `.ispac` archive."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from packtrain.model.base.source_location import SourceLocation
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node, parse

MAX_FILE_BYTES = 64 << 20
MAX_ARCHIVE_BYTES = 512 << 20
MAX_MEMBERS = 10_000
_LIMITS_MESSAGE = f"the limits are {MAX_MEMBERS:,} files and {MAX_ARCHIVE_BYTES >> 20} MB unpacked"
_ENTRY_SIGNATURE = b"PK\x01\x02"
"""Starts each central directory entry. Counted because the declared entry count can be false."""
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError)


@dataclass(frozen=True)
class ProjectFiles:
    """The files of the project at `path`. Names match case-insensitively, as on Windows.

    `readers` maps each file name to a function that returns the file's content.
    """

    path: Path
    readers: Mapping[str, Callable[[], bytes]]

    @classmethod
    def from_directory(cls, directory: Path) -> ProjectFiles:
        """List the files in `directory`, without recursion."""
        try:
            files = sorted(file for file in directory.iterdir() if not file.is_dir())
        except OSError as error:
            raise _create_read_error(directory, error) from None
        return cls(directory, {file.name: partial(read_file, file) for file in files})

    @classmethod
    def from_archive(cls, file: Path) -> ProjectFiles:
        """List the members of the `.ispac` `file`. Nothing is extracted to disk."""
        location = SourceLocation(str(file))
        content = read_file(file, MAX_ARCHIVE_BYTES)
        if content.count(_ENTRY_SIGNATURE) > MAX_MEMBERS:  # Before zipfile allocates the entries.
            raise UnsupportedError("file too large", _LIMITS_MESSAGE, location)
        try:
            archive = zipfile.ZipFile(io.BytesIO(content))
        except _ZIP_ERRORS as error:
            raise UnsupportedError("damaged .ispac", str(error), location) from None
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > MAX_ARCHIVE_BYTES:
            raise UnsupportedError("file too large", _LIMITS_MESSAGE, location)
        readers = {}
        casefolded_names = set()
        for entry in entries:
            name = unquote(entry.filename)
            if (
                name.casefold() in casefolded_names
                or name.startswith(".")
                or set(name) & set("/\\:\0")
            ):
                raise UnsupportedError("damaged .ispac", f"it may not hold {name!r}", location)
            casefolded_names.add(name.casefold())
            readers[name] = partial(_unpack, archive, entry, SourceLocation(f"{file}/{name}"))
        return cls(file, readers)

    def find_by_suffix(self, suffix: str) -> Iterator[str]:
        """Yield the file names that end in the lower-case `suffix`."""
        return (name for name in self.readers if name.casefold().endswith(suffix))

    def find(self, name: str) -> str | None:
        """Return the file name that matches `name`, or None. An exact match has precedence."""
        if name in self.readers:
            return name
        return next(
            (candidate for candidate in self.readers if candidate.casefold() == name.casefold()),
            None,
        )

    def parse_document(self, name: str) -> Node:
        """Parse the file `name`. Raise `UnsupportedError` if it is malformed or encrypted."""
        root = parse(self.readers[name](), str(self.path / name))
        if root.tag == "EncryptedData":
            hint = "save it in SSIS with the protection level DontSaveSensitive"
            raise UnsupportedError("encrypted package", hint, root.location)
        return root


def read_file(file: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return the content of `file`.

    Raise `UnsupportedError` if it is unreadable or larger than `limit` bytes.
    """
    try:
        if not file.is_file():
            raise UnsupportedError(
                "missing file", "there is no such file", SourceLocation(str(file))
            )
        _check_size(file.stat().st_size, limit, SourceLocation(str(file)))
        return file.read_bytes()
    except OSError as error:
        raise _create_read_error(file, error) from None


def _create_read_error(path: Path, error: OSError) -> UnsupportedError:
    return UnsupportedError("unreadable file", str(error.strerror), SourceLocation(str(path)))


def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, location: SourceLocation) -> bytes:
    _check_size(entry.file_size, MAX_FILE_BYTES, location)
    is_supported_method = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if entry.flag_bits & 1 or not is_supported_method:
        raise UnsupportedError(
            "damaged .ispac",
            "the member is encrypted or uses an unsupported compression method",
            location,
        )
    try:
        with archive.open(entry) as member:
            return member.read(entry.file_size + 1)  # Bounded, even if the size is false.
    except _ZIP_ERRORS as error:
        raise UnsupportedError("damaged .ispac", str(error), location) from None


def _check_size(size: int, limit: int, location: SourceLocation) -> None:
    if size > limit:
        raise UnsupportedError("file too large", f"the limit is {limit >> 20} MB", location)
