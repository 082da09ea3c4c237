"""The resources of one run of a flow: DuckDB databases, temporary files and threads."""

import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import ExitStack, suppress
from typing import Any

import pyarrow as pa
lazy import duckdb

from packtrain import Context
from packtrain.temporary import TemporaryDirectory

_MEMORY_RELEASE_INTERVAL = 0.25
_DUCKDB_CONFIG = frozendict(
    autoinstall_known_extensions=False,
    autoload_known_extensions=False,
    python_enable_replacements=False,
    threads=1,
)


class FlowResources:
    """Runs a flow's blocking calls in threads, interrupts them on a cancel, and closes resources.

    Resources are opened on first use, since a small flow needs none of them.
    """

    def __init__(self, task_context: Context) -> None:
        self._task_context = task_context
        self._exit_stack = ExitStack()
        self._interrupt_callbacks: list[Callable[[], Any]] = []
        self._expression_database: duckdb.DuckDBPyConnection | None = None
        self._expression_database_lock = threading.Lock()
        self._memory_release_time = time.monotonic()
        self._has_resources = False
        self._is_interrupted = False

    def register(
        self, close: Callable[[], Any], interrupt: Callable[[], Any] | None = None
    ) -> None:
        """Call `close` when the flow ends, and `interrupt` when a blocking call is cancelled."""
        self._has_resources = True
        self._exit_stack.callback(close)
        if interrupt:
            self._interrupt_callbacks.append(interrupt)

    def open_duckdb(self, **settings: Any) -> duckdb.DuckDBPyConnection:
        """Open a database with `settings`, which spills to a private directory. This blocks."""
        spill_directory = TemporaryDirectory()
        self.register(spill_directory.close)
        config: dict[str, Any] = {**_DUCKDB_CONFIG, "temp_directory": str(spill_directory.path)}
        database = duckdb.connect(config=config | settings)
        self.register(database.close, database.interrupt)
        database.execute("SET enable_progress_bar = false")
        return database

    def open_expression_connection(self) -> duckdb.DuckDBPyConnection:
        """Open a connection to the one database for expressions, since a database starts slowly."""
        with self._expression_database_lock:
            if self._expression_database is None:
                self._expression_database = self.open_duckdb(allocator_flush_threshold="4MB")
            connection = self._expression_database.cursor()
        self.register(connection.close, connection.interrupt)
        connection.execute("SET enable_progress_bar = false; PRAGMA disable_optimizer")
        return connection

    def raise_if_interrupted(self) -> None:
        """Raise `InterruptedError` after a cancel. A long loop in a thread must call this."""
        if self._is_interrupted:
            raise InterruptedError

    async def run_in_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with `arguments` in a thread. A cancel interrupts all resources."""
        return await self._task_context.in_thread(
            self._call, function, arguments, interrupt=self._interrupt
        )

    def _call[T](self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        # Arrow's allocator retains the memory that each thread frees, which soon exceeds the
        # memory of the live rows.
        if time.monotonic() - self._memory_release_time > _MEMORY_RELEASE_INTERVAL:
            self._memory_release_time = time.monotonic()
            pa.default_memory_pool().release_unused()
        return function(*arguments)

    async def iterate_in_thread[T](self, items: Generator[T]) -> AsyncGenerator[T]:
        """Advance the blocking generator `items` in a thread. It must not yield None."""
        self.register(items.close)
        while (item := await self.run_in_thread(next, items, None)) is not None:
            yield item

    def _interrupt(self) -> None:
        self._is_interrupted = True
        for interrupt in list(self._interrupt_callbacks):
            with suppress(Exception):  # the resource may already be closed
                interrupt()

    def release(self) -> None:
        """Close the registered resources in reverse order. This blocks."""
        self._exit_stack.close()

    async def close(self) -> None:
        """Call `release` in a thread, if any resource is registered."""
        if self._has_resources:
            await self._task_context.in_thread(self.release)
