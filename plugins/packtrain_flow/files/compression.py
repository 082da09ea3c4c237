"""Rejecting compressed files by name, since no reader or writer supports them."""

import re
from pathlib import Path

from packtrain.errors import TaskError

_COMPRESSIONS_BY_SUFFIX = frozendict(
    {
        ".7z": "7z",
        ".br": "brotli",
        ".bz2": "bzip2",
        ".gz": "gzip",
        ".gzip": "gzip",
        ".lz4": "lz4",
        ".lzma": "lzma",
        ".rar": "rar",
        ".snappy": "snappy",
        ".tgz": "gzip",
        ".xz": "xz",
        ".z": "LZW",
        ".zip": "zip",
        ".zst": "zstd",
        ".zstd": "zstd",
    }
)
_SIGNATURES = frozendict(
    {
        "7z": rb"7z\xbc\xaf\x27\x1c",
        "bzip2": rb"BZh[1-9]1AY&SY",
        "gzip": rb"\x1f\x8b\x08",
        "lz4": rb"\x04\x22\x4d\x18",
        "LZW": rb"\x1f\x9d",
        "rar": rb"Rar!\x1a\x07",
        "xz": rb"\xfd7zXZ\x00",
        "zip": rb"PK\x03\x04",
        "zstd": rb"\x28\xb5\x2f\xfd",
    }
)
_SIGNATURE_SIZE = 10
DECOMPRESS_HINT = "decompress it first, such as with a 'process' task"
COMPRESS_HINT = "write an uncompressed file, and compress it with a 'process' task"


def reject_compressed_suffix(path: Path, hint: str) -> None:
    """Raise an error that ends with `hint` if the suffix of `path` names a compression."""
    if compression := _COMPRESSIONS_BY_SUFFIX.get(path.suffix.lower()):
        raise _build_error(path, compression, hint)


def reject_compressed_content(path: Path, *, is_workbook: bool) -> None:
    """Raise if `path` starts with the signature of a compression. A workbook may be a zip."""
    with path.open("rb") as file:
        prefix = file.read(_SIGNATURE_SIZE)
    for compression, signature in _SIGNATURES.items():
        if not re.match(signature, prefix):
            continue
        if compression != "zip":
            raise _build_error(path, compression, DECOMPRESS_HINT)
        if not is_workbook:
            hint = f"{DECOMPRESS_HINT}, or set 'format: excel' if it is a workbook"
            raise _build_error(path, compression, hint)


def _build_error(path: Path, compression: str, hint: str) -> TaskError:
    return TaskError(f"{path}: {compression} compression is not supported; {hint}")
