"""Masks secrets in what Python code writes to `sys.stdout` and `sys.stderr` during a run."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from packtrain.engine.values.secret_masker import Masker

_MAX_PENDING_LENGTH = 1 << 16


class _MaskedStream:
    """Buffers each line, since a secret may be written in several calls."""

    def __init__(self, stream: Any, masker: Masker) -> None:
        self.unmasked = stream
        self._masker = masker
        self._pending = ""
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmasked, name)

    def write(self, data: Any) -> int:
        with self._lock:
            self._pending += self._decode(data)
            if not self._masker or len(self._pending) > _MAX_PENDING_LENGTH:
                self.write_pending()
            else:
                self.write_pending(self._pending.rfind("\n") + 1)
        return len(data)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self.write_pending()
        self.unmasked.flush()

    def write_pending(self, length: int | None = None) -> None:
        """Mask and write the first `length` buffered characters, by default all of them."""
        with self._lock:
            text = self._pending[:length]
            self._pending = self._pending[len(text) :]
            if text:
                self.unmasked.write(self._encode(self._masker.mask(text)))

    def _decode(self, data: Any) -> Any:
        return data

    def _encode(self, text: str) -> Any:
        return text


class _MaskedBinaryStream(_MaskedStream):
    def _decode(self, data: Any) -> str:
        return str(data, "utf-8", "surrogateescape")

    def _encode(self, text: str) -> bytes:
        return text.encode("utf-8", "surrogateescape")


@contextmanager
def _mask_stream(stream: TextIO | None, masker: Masker) -> Iterator[Any]:
    if stream is None:  # its file descriptor was closed when the process started
        yield None
        return
    wrappers = [_MaskedStream(stream, masker)]
    if hasattr(stream, "buffer"):
        wrappers.append(_MaskedBinaryStream(stream.buffer, masker))
        vars(wrappers[0])["buffer"] = wrappers[1]
    try:
        yield wrappers[0]
    finally:
        for wrapper in wrappers:
            with suppress(OSError):  # a closed pipe must not change the run's exit code
                wrapper.write_pending()


@contextmanager
def mask_standard_streams(masker: Masker) -> Iterator[None]:
    """Mask the secrets of `masker`. Use this only in packtrain's own process, not in a host's."""
    with (
        _mask_stream(sys.stdout, masker) as stdout,
        _mask_stream(sys.stderr, masker) as stderr,
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        yield
