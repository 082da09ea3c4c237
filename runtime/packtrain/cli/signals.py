"""SIGINT handling during startup and shutdown, when there is nothing to clean up.

A KeyboardInterrupt inside an import can surface as almost any exception, so the handlers exit.
"""

import atexit
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

EXIT_CANCELLED = 3

_STDERR = 2
_SHOW_CURSOR = b"\x1b[?25h"


def exit_immediately(exit_code: int, message: str = "") -> NoReturn:
    """Write `message` to standard error and exit without cleanup. Safe in a signal handler."""
    with suppress(OSError):
        if os.isatty(_STDERR):
            os.write(_STDERR, _SHOW_CURSOR)  # the live tree hides it
        if message:
            os.write(_STDERR, f"{message}\n".encode())
    os._exit(exit_code)


def install_startup_handler() -> None:
    """Make SIGINT exit immediately, until `restore_default_handler` is called."""
    _replace_handler(signal.default_int_handler, _exit_during_startup)
    # Python removes its handlers as it shuts down, and a late SIGINT would replace the exit code.
    atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)


def restore_default_handler() -> None:
    """Make SIGINT raise KeyboardInterrupt again."""
    _replace_handler(_exit_during_startup, signal.default_int_handler)


def install_shutdown_handler(exit_code: int) -> None:
    """Make SIGINT exit immediately with `exit_code`, the code of the finished command."""
    _replace_handler(signal.default_int_handler, lambda *_: exit_immediately(exit_code))


def _exit_during_startup(*_: object) -> None:
    exit_immediately(EXIT_CANCELLED, "cancelled; nothing was started")


def _replace_handler(expected_handler: object, new_handler: Callable[..., object]) -> None:
    """Leave any other handler installed: a shell starts a background job with SIGINT ignored."""
    if signal.getsignal(signal.SIGINT) is expected_handler:
        signal.signal(signal.SIGINT, new_handler)
