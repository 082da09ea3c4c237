"""File locks, durable writes, process groups and socket passing, on POSIX and Windows.

The contracts are documented on the POSIX implementations.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


class Watchdog(NamedTuple):
    """Identifies a session leader that is started after its watchdog.

    Start it with `environment`, by which the watchdog finds it until `watch` gets its pid.
    """

    environment: dict[str, str]
    watch: Callable[[int], object]


if sys.platform == "win32":
    import msvcrt

    # Far past the end of any file, since a Windows lock also blocks readers.
    _LOCKED_BYTE = 1 << 62

    def lock(descriptor: int, *, wait: bool = True) -> bool:
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        while True:
            with suppress(OSError):
                msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
                return True
            if not wait:
                return False

    def unlock(descriptor: int) -> None:
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def sync_directory(directory: Path) -> None:
        """Do nothing: Windows cannot open a directory to flush it."""

    def stop_group(leader_pid: int, *, force: bool) -> None:
        command = ["taskkill", "/T", "/PID", str(leader_pid)]
        if force:
            command.append("/F")
        subprocess.run(command, capture_output=True)

    def kill_group(leader_pid: int) -> None:
        stop_group(leader_pid, force=True)

    def is_group_alive(leader_pid: int) -> bool:
        return False  # taskkill has waited

    @contextmanager
    def start_watchdog(leader_pid: int | None = None) -> Iterator[Watchdog]:
        """Do nothing: Windows has no watchdog."""
        yield Watchdog({}, lambda leader_pid: None)

    def share_socket(connection: socket.socket, pid: int) -> bytes:
        return connection.share(pid).hex().encode()

    def receive_socket(token: bytes) -> socket.socket:
        return socket.fromshare(bytes.fromhex(token.decode()))

    def describe_exit(status: int) -> str:
        return f"exited with status {status}"

else:
    import fcntl

    def lock(descriptor: int, *, wait: bool = True) -> bool:
        """Lock `descriptor` exclusively, until it is closed or its process dies.

        Return False if it is locked elsewhere and `wait` is False.
        """
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(descriptor: int) -> None:
        """Release the lock on `descriptor`."""
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def sync_directory(directory: Path) -> None:
        """Flush the entries of `directory`, so that they survive a power failure."""
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def kill_group(leader_pid: int) -> None:
        """Send SIGKILL to the process group `leader_pid`, but not to the rest of its session."""
        _signal_group(leader_pid, signal.SIGKILL)

    def stop_group(leader_pid: int, *, force: bool) -> None:
        """Send SIGTERM, or SIGKILL with `force`, to each group in the session `leader_pid`."""
        for group in {leader_pid, *_find_session_groups(leader_pid)}:
            _signal_group(group, signal.SIGKILL if force else signal.SIGTERM)

    def is_group_alive(leader_pid: int) -> bool:
        """Return True if a process in the group or session `leader_pid` is still running."""
        # In a container orphans may never be reaped, and signalling a zombie succeeds.
        if sys.platform == "linux":
            return bool(_find_session_groups(leader_pid))
        return _signal_group(leader_pid, 0)

    def _signal_group(group: int, signal_number: int) -> bool:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal_number)
            return True
        return False

    def _find_session_groups(leader_pid: int) -> set[int]:
        """Return the session's live groups. `timeout` and job-control shells create new ones."""
        groups = set()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, ValueError):
                state, _, group, session = stat.read_bytes().rpartition(b")")[2].split()[:4]
                if leader_pid in (int(group), int(session)) and state != b"Z":
                    groups.add(int(group))
        return groups

    @contextmanager
    def start_watchdog(leader_pid: int | None = None) -> Iterator[Watchdog]:
        """Kill the session `leader_pid` if this process dies in the context, even by SIGKILL."""
        script = """
            read leader && read _
            [ "$leader" ] && kill -s KILL -- "-$leader"
            for stat in /proc/[0-9]*/stat; do
                read -r line < "$stat" && set -- ${line##*) } || continue
                if [ "$leader" ]; then [ "$4" = "$leader" ]
                else grep -qsxz "PACKTRAIN_WATCHDOG=$$" "${stat%stat}environ"
                fi && kill -s KILL -- "-$3"
            done
        """
        with subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as watchdog:

            def watch(leader_pid: int) -> None:
                assert watchdog.stdin
                os.write(watchdog.stdin.fileno(), b"%d\n" % leader_pid)

            try:
                if leader_pid:
                    watch(leader_pid)
                yield Watchdog({"PACKTRAIN_WATCHDOG": str(watchdog.pid)}, watch)
            finally:
                watchdog.kill()

    def share_socket(connection: socket.socket, pid: int) -> bytes:
        """Return the token with which the child `pid` gets `connection` from `receive_socket`."""
        return str(connection.fileno()).encode()

    def receive_socket(token: bytes) -> socket.socket:
        """Return the socket for which the parent's `share_socket` returned `token`."""
        os.set_inheritable(int(token), False)
        return socket.socket(fileno=int(token))

    def describe_exit(status: int) -> str:
        """Return a phrase for the return code `status`, such as "was killed by SIGKILL"."""
        if status >= 0:
            return f"exited with status {status}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"


def write_atomically(file: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace `file` with `content`. After a crash it has either the old or the new content."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".{file.name}.tmp")
    descriptor = os.open(temporary_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
    except OSError:
        temporary_file.unlink()
        raise
    temporary_file.replace(file)
    sync_directory(file.parent)
