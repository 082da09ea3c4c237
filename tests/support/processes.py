"""Looking at this machine's processes."""

import time
from contextlib import suppress
from pathlib import Path


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def with_in(part, text):
    """The live processes that have this text in their `cmdline` or `environ`."""
    found = []
    for file in Path("/proc").glob(f"[0-9]*/{part}"):
        with suppress(OSError):
            if text.encode() in file.read_bytes() and is_alive(file.parent.name):
                found.append(int(file.parent.name))
    return found


def wait_until(condition, seconds=20):
    """For what happens in a process that can no longer tell us."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
