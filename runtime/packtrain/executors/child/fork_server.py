"""The fork server: a small process with packtrain imported, from which children are forked.

The host itself is never forked, since it has threads, and sockets that a child must not share. Each
request contains three descriptors: the child's channel, its output, and a status socket on which
the server writes its process id and, later, its exit status.
"""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from packtrain import system
from packtrain.executors.child.main import serve_parent
from packtrain.loading import Plugins


def serve_fork_requests(control_socket: socket.socket, preload: list[str]) -> None:
    """Import `preload`, then fork a child for each request until `control_socket` closes."""
    _preload_modules(preload)
    status_descriptors: dict[int, int] = {}
    signal_reader, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    try:
        while True:
            ready = select.select([control_socket, signal_reader], [], [])[0]
            if signal_reader in ready:
                signal_reader.recv(4096)
                _report_exits(status_descriptors)
            if control_socket in ready:
                message, descriptors, _, _ = socket.recv_fds(control_socket, 1, 3)
                if not message:
                    return
                channel, output, status_descriptor = descriptors
                pid = os.fork()
                if pid == 0:
                    unused_descriptors = [
                        status_descriptor,
                        *status_descriptors.values(),
                        control_socket.detach(),
                        signal_reader.detach(),
                        signal_writer.detach(),
                    ]
                    _run_child(channel, output, unused_descriptors)
                status_descriptors[pid] = status_descriptor
                _write_integer(status_descriptor, pid)
                os.close(channel)
                os.close(output)
    finally:
        for pid in status_descriptors:
            system.kill_group(pid)


def _preload_modules(preload: list[str]) -> None:
    for name in preload:
        import_module(name)
    import_module("asyncio.unix_events")
    import_module("concurrent.futures.thread")
    tasks = Plugins().tasks
    for name in ("python", "set", "sql"):
        with suppress(Exception):  # reported when a task needs it
            tasks[name]
    gc.freeze()  # or the collector would copy every page into each child


def _report_exits(status_descriptors: dict[int, int]) -> None:
    while status_descriptors:
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        system.kill_group(pid)  # any processes that the child started
        status_descriptor = status_descriptors.pop(pid)
        _write_integer(status_descriptor, os.waitstatus_to_exitcode(wait_status))
        os.close(status_descriptor)


def _write_integer(status_descriptor: int, number: int) -> None:
    with suppress(OSError):
        os.write(status_descriptor, b"%d\n" % number)


def _run_child(channel: int, output: int, unused_descriptors: list[int]) -> NoReturn:
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (output, *unused_descriptors):
            os.close(descriptor)
        os.set_inheritable(channel, False)
        serve_parent(socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    serve_fork_requests(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
