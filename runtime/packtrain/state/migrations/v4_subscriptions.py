"""Format 4: the cursors of named and durable subscribers."""

STATEMENTS: tuple[str, ...] = (
    # `position` is the last journal id that was handled. `gap_end` is the highest id that
    # retention deleted ahead of it. With a `project`, the subscriber receives only its runs.
    """CREATE TABLE subscriptions (
        name TEXT PRIMARY KEY,
        project TEXT,
        position INTEGER NOT NULL,
        gap_end INTEGER NOT NULL DEFAULT 0
    ) WITHOUT ROWID""",
    # The position of each durable subscriber in a run whose end it has not handled.
    """CREATE TABLE acknowledgements (
        run TEXT NOT NULL,
        subscriber TEXT NOT NULL,
        position INTEGER NOT NULL,
        PRIMARY KEY (run, subscriber)
    ) WITHOUT ROWID""",
    """CREATE TRIGGER acknowledgements_pruned AFTER DELETE ON runs
    BEGIN
        DELETE FROM acknowledgements WHERE run = old.id;
    END""",
)
