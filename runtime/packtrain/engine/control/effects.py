"""The effects of a task on its transaction, and on the decisions of a later resume."""

from packtrain.engine.context import FrameLogger
from packtrain.engine.frame import Frame
from packtrain.engine.transactions.session_leases import DatabaseEffects
from packtrain.engine.values.variable_cell import Value
from packtrain.events import EffectsRecorded
from packtrain.model import Action, Task


def warn_of_pending_removals(frame: Frame) -> None:
    """A program cannot know which files its transaction is about to move or delete."""
    files = frame.transaction.files if frame.transaction else None
    if files is None or frame.kind not in ("process", "python"):
        return
    path = files.take_unreported_removal()
    if path:
        FrameLogger(frame).warning(
            f"this task still sees {path}, since moves and deletes in a transaction take effect at "
            "its commit; to remove a file at once, give that task transaction: not_supported"
        )


def publish_effects(frame: Frame) -> None:
    """Call this before `frame` commits. It raises if the commit would lose rows."""
    if not (isinstance(frame.definition, Task) and isinstance(frame.definition.action, Action)):
        return  # the files of a container's transaction are those of the tasks in it
    run = frame.run
    effects = frame.resources.leases.take_effects() if frame.resources.leases else DatabaseEffects()
    if effects.cleared_tables:
        run.ledger.check_cleanup(frame.path, effects.cleared_tables)
    files = frame.unit_of_work.files
    has_signals = bool(frame.unit_of_work.signals)
    has_written = effects.has_written or has_signals or bool(files and files.has_content_writes)
    if has_written or effects.setting_changes:
        event = EffectsRecorded(
            run=run.id,
            path=frame.path,
            has_written=has_written,
            has_added_rows=effects.has_added_rows
            or has_signals
            or bool(files and files.has_appends),
            has_autocommitted=effects.has_autocommitted,
            loaded_tables=tuple(map(run.secrets.mask, sorted(effects.loaded_tables))),
            value=run.protect_value(Value(effects.setting_changes or None)),
        )
        run.publish(event)
