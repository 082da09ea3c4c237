"""Faults at the boundaries of the commit protocol: file system calls, the database, the journal."""

import asyncio
import errno
import os
import random
import signal
import sys
import threading
from collections import Counter
from typing import NamedTuple

from packtrain.errors import StateError
from packtrain.events import CommitFinished, CommitStarted, FileStaged
from packtrain.file_changes import write_ahead
from packtrain.subscribers.journal_writer import JournalWriter
from packtrain_sql.errors import DatabaseError
from packtrain_sql.postgres.session import PostgresSession
from packtrain_sql.session.embedded import EmbeddedSession
from packtrain_sql.session.transactions import Transactional

SYSTEM_CALLS = ("fsync", "replace", "link", "unlink", "rmdir", "mkdir")
PROTOCOL_MODULES = ("packtrain.file_changes", "packtrain_tasks.file")


class Failure(NamedTuple):
    attempt: int
    boundary: str
    occurrence: int
    kind: str


class FailureInjector:
    """Patches this process. `report(kind, value)` gets each boundary passed and fault injected."""

    def __init__(self, failures, seed, report):
        self._failures = {(failure.boundary, failure.occurrence): failure for failure in failures}
        self._rng = random.Random(seed)
        self._report = report
        self._counts = Counter()
        self._lock = threading.Lock()

    def install(self):
        for name in SYSTEM_CALLS:
            setattr(os, name, self._wrap_system_call(name, getattr(os, name)))
        write_ahead._write_all = self._wrap_write(write_ahead._write_all)
        for session_class in (EmbeddedSession, PostgresSession):
            session_class.prepare = self._wrap_session("prepare", session_class.prepare)
        Transactional.commit = self._wrap_session("commit", Transactional.commit)
        JournalWriter.handle_batch = self._wrap_journal(JournalWriter.handle_batch)

    def _pass_boundary(self, boundary, error):
        with self._lock:
            self._report("boundary", boundary)
            failure = self._failures.get((boundary, self._counts[boundary]))
            self._counts[boundary] += 1
            if failure is None:
                return
            self._report("injected", failure)
            if failure.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise error

    def _wrap_system_call(self, name, function):
        def call_with_failures(*arguments, **keywords):
            if not _is_called_by_protocol():
                return function(*arguments, **keywords)
            self._pass_boundary(f"{name}: before", _create_io_error())
            function(*arguments, **keywords)
            self._pass_boundary(f"{name}: after", _create_io_error())
            return None

        return call_with_failures

    def _wrap_write(self, write):
        def write_with_failures(stream, content):
            split_index = self._rng.randint(0, len(content))
            write(stream, content[:split_index])
            is_intent = str(stream.name).endswith(".intent")
            self._pass_boundary(f"{'intent' if is_intent else 'append'}: torn", _create_io_error())
            write(stream, content[split_index:])

        return write_with_failures

    def _wrap_session(self, name, method):
        async def call_with_failures(session, *arguments):
            # A slow database lets parallel commits overtake each other.
            await asyncio.sleep(self._rng.choice((0, 0, 0.04)))
            error = DatabaseError("the connection was lost")
            self._pass_boundary(f"database {name}: before", error)
            result = await method(session, *arguments)
            self._pass_boundary(f"database {name}: after", error)
            return result

        return call_with_failures

    def _wrap_journal(self, handle_batch):
        async def store_with_failures(journal, events):
            classes = (FileStaged, CommitStarted, CommitFinished)
            names = sorted({event.event for event in events if isinstance(event, classes)})
            error = StateError("disk I/O error")
            for name in names:
                self._pass_boundary(f"journal {name}: before", error)
            await handle_batch(journal, events)
            for name in names:
                self._pass_boundary(f"journal {name}: after", error)

        return store_with_failures


def _create_io_error():
    return OSError(errno.EIO, os.strerror(errno.EIO))


def _is_called_by_protocol():
    frame = sys._getframe(2)
    while frame:
        if frame.f_globals.get("__name__", "").startswith(PROTOCOL_MODULES):
            return True
        frame = frame.f_back
    return False
