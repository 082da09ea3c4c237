"""Detection of processes that have a file open for writing. Only Linux reports them."""

import os
import signal
import stat
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "linux":
    import fcntl

    # These deny a lease whenever the server has not delegated the file, even with no writer.
    _NETWORK_FILE_SYSTEMS = frozenset({"nfs", "nfs4", "cifs", "smb3"})

    def is_open_for_writing(file: Path, *, include_current_process: bool) -> bool:
        """Return True if a process on this machine is known to have `file` open for writing.

        A lease detects any writer of a file that the current user owns. For other files, `/proc`
        shows the writers that the current user may inspect. This blocks.
        """
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return False
        current_pid = str(os.getpid())
        # Checked before the lease: closing a descriptor drops this process's POSIX locks on `file`.
        if include_current_process and _has_write_descriptor(current_pid, status):
            return True
        is_lease_granted = _try_read_lease(file)
        if is_lease_granted:
            return False
        for process_directory in Path("/proc").glob("[0-9]*"):
            pid = process_directory.name
            if pid != current_pid and _has_write_descriptor(pid, status):
                return True
        if is_lease_granted is None or _is_on_network_file_system(status):
            return False
        if _has_write_descriptor(current_pid, status):
            return include_current_process
        # The writer has closed the file meanwhile, or belongs to another user or container.
        return _try_read_lease(file) is False

    def _try_read_lease(file: Path) -> bool | None:
        """Return whether a read lease on `file` is granted, or None if it cannot be requested."""
        try:
            descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        try:
            # A writer that breaks the lease signals this process. The default, SIGIO, is fatal.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return False
        except OSError:
            return None
        finally:
            os.close(descriptor)
        return True

    def _has_write_descriptor(pid: str, status: os.stat_result) -> bool:
        """Return True if process `pid` has the file with `status` open for writing."""
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            for link in links:
                with suppress(OSError):
                    # The permission bits of the link are the access mode of the descriptor.
                    is_writable = link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if is_writable and os.path.samestat(link.stat(), status):
                        return True
        return False

    def _is_on_network_file_system(status: os.stat_result) -> bool:
        device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
        with suppress(OSError):
            for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
                mount_fields, _, file_system_fields = line.partition(" - ")
                if mount_fields.split()[2] == device:
                    return file_system_fields.split()[0] in _NETWORK_FILE_SYSTEMS
        return False

else:

    def is_open_for_writing(file: Path, *, include_current_process: bool) -> bool:
        """Return False: this operating system does not report the writers of `file`."""
        return False
