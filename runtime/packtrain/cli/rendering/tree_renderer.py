"""Renders a run as a tree of tasks with timings and row counts, either once or live."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text
lazy from rich.live import Live

from packtrain import events
from packtrain.cli import output
from packtrain.cli.rendering.line_renderer import (
    LineRenderer,
    format_messages,
    format_row_counts,
    format_status,
)
from packtrain.engine import TaskRecord
from packtrain.runtime.runs.run_view import RunView

_SYMBOLS_AND_STYLES = frozendict(
    succeeded=("✓", "green"),
    restored=("↺", "green"),
    failed=("✗", "bold red"),
    cancelled=("■", "yellow"),
    interrupted=("■", "yellow"),
    abandoned=("⊘", "dim"),
    rolled_back=("↩", "yellow"),
    disabled=("-", "dim"),
    not_run=("·", "dim"),
    queued=("…", "cyan"),
    running=("▶", "bold cyan"),
    waiting=("‖", "magenta"),
    cancelling=("■", "yellow"),
)
_MAX_INDENT_DEPTH = 20
_MAX_FINAL_HEIGHT = 200
_REFRESH_INTERVAL = 0.125
# Values of `max_siblings` and `collapse`, from the most detailed to the most compact.
_DETAIL_LEVELS = ((30, False), (30, True), (3, True))


def render_tree(
    view: RunView, *, max_siblings: int | None = None, collapse: bool = False
) -> Iterator[Text]:
    """Yield one line for each task in `view`.

    Among the tasks that ended without failing, only the last `max_siblings` of each parent are
    shown, and `collapse` hides their children.
    """
    root = view.ledger.records.get(view.root_path)
    if root is None:
        return
    stack: list[tuple[TaskRecord | int, int]] = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        indent = "  " * min(depth, _MAX_INDENT_DEPTH)
        if isinstance(node, int):
            yield Text(f"{indent}… {node:,} more", "dim")
            continue
        yield _render_task(view, node, indent)
        if not (collapse and node.parent and _is_collapsible(node)):
            children = _get_visible_children(node, max_siblings)
            stack += [(child, depth + 1) for child in reversed(children)]


def _get_visible_children(record: TaskRecord, max_siblings: int | None) -> list[TaskRecord | int]:
    """Return the children of `record` to show, preceded by the number of hidden ones, if any."""
    children: list[TaskRecord] = []
    for child in record.children.values():
        if child.kind == "child":  # a child package is drawn as part of the task that calls it
            children += child.children.values()
        else:
            children.append(child)
    collapsible = [child for child in children if _is_collapsible(child)]
    if max_siblings is None or len(collapsible) <= max_siblings + 1:
        return list(children)
    hidden = set(collapsible[: len(collapsible) - max_siblings])
    return [len(hidden), *(child for child in children if child not in hidden)]


def _is_collapsible(record: TaskRecord) -> bool:
    return record.status not in (None, "failed")


def _render_task(view: RunView, record: TaskRecord, indent: str) -> Text:
    status = view.get_status(record)
    symbol, style = _SYMBOLS_AND_STYLES[status]
    line = Text.assemble(indent, (f"{symbol} ", style), output.escape_for_terminal(record.name))
    if status == "running":
        elapsed = datetime.now(UTC) - view.start_times[record.path]
        line.append(f"  {output.format_duration(elapsed.total_seconds())}", "cyan")
    elif status in ("succeeded", "failed", "cancelled"):
        line.append(f"  {output.format_duration(record.duration or view.duration)}", "dim")
    if status not in ("succeeded", "running"):
        line.append(f"  {format_status(status)}", style)
    if record.attempts > 1:
        line.append(f"  attempt {record.attempts}", "yellow")
    if counts := view.counts.get(record.path):
        line.append(output.escape_for_terminal(f"  {format_row_counts(counts)}"), "blue")
    if record.error and record.error.path == record.path:
        first_line = record.error.message.partition("\n")[0]
        line.append(output.escape_for_terminal(f"  {first_line}"), "red")
    return line


class LiveTreeRenderer(LineRenderer):
    """Redraws the tree in a terminal from a thread, at a fixed rate independent of the events."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(highlight=False)
        self._view = RunView()
        self._pending_messages: list[str] = []
        self._lock = threading.Lock()

    def show(self, event: events.Event) -> None:
        with self._lock:
            self._view.apply(event)
            self._pending_messages += format_messages(event)

    @contextmanager
    def render_run(self) -> Iterator[None]:
        self._view = RunView()
        run_finished = threading.Event()
        live = Live(console=self._console, auto_refresh=False, transient=True)

        def refresh_periodically() -> None:
            while not run_finished.wait(_REFRESH_INTERVAL):
                live.update(self._render_frame(self._console.height - 2), refresh=True)

        refresh_thread = threading.Thread(target=refresh_periodically, daemon=True)
        with live:
            refresh_thread.start()
            try:
                yield
            finally:
                run_finished.set()
                refresh_thread.join()
        if final_frame := self._render_frame(_MAX_FINAL_HEIGHT):
            self._console.print(final_frame)

    def _render_frame(self, max_height: int) -> Text:
        """Print the pending messages, and return the tree in at most `max_height` lines."""
        with self._lock:
            messages = self._pending_messages
            self._pending_messages = []
            for max_siblings, collapse in _DETAIL_LEVELS:
                lines = list(render_tree(self._view, max_siblings=max_siblings, collapse=collapse))
                if len(lines) <= max_height:
                    break
        if messages:
            self._console.out(output.escape_for_terminal("\n".join(messages)))
        if len(lines) > max_height:
            lines = [lines[0], Text("  …", "dim"), *lines[2 - max_height :]]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)
