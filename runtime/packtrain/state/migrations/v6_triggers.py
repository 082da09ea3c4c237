"""Format 6: the triggers of jobs, and their occurrences that have yet to queue a run."""

STATEMENTS: tuple[str, ...] = (
    # One row for each source of a trigger: a signal's name, a job's identity or a file pattern.
    # `kind` is signal, file, or a job's status. `parameters` describes a valid payload.
    """CREATE TABLE trigger_sources (
        identity TEXT NOT NULL,
        trigger TEXT NOT NULL,
        source TEXT NOT NULL,
        kind TEXT NOT NULL,
        project TEXT NOT NULL,
        parameters TEXT,
        PRIMARY KEY (identity, trigger, source)
    ) WITHOUT ROWID""",
    "CREATE INDEX trigger_sources_by_source ON trigger_sources (source, kind)",
    # `data` is a signal's payload, a run's id, or the versions of files. An id is never reused,
    # since it is the idempotency key of the run.
    """CREATE TABLE trigger_occurrences (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        identity TEXT NOT NULL,
        trigger TEXT NOT NULL,
        source TEXT NOT NULL,
        data TEXT NOT NULL
    )""",
    "CREATE INDEX occurrences_by_trigger ON trigger_occurrences (identity, trigger, source)",
    # The last version of each file that has triggered the job. `removed` is when it was missed.
    """CREATE TABLE trigger_files (
        identity TEXT NOT NULL,
        path TEXT NOT NULL,
        size INTEGER NOT NULL,
        mtime_ns INTEGER NOT NULL,
        ctime_ns INTEGER NOT NULL,
        removed REAL,
        PRIMARY KEY (identity, path)
    ) WITHOUT ROWID""",
    "CREATE INDEX removed_trigger_files ON trigger_files (removed) WHERE removed IS NOT NULL",
    # The cursor tells a later trigger or wait that the signal has been received.
    """CREATE TRIGGER signal_occurred AFTER INSERT ON signals
    WHEN EXISTS (SELECT 1 FROM trigger_sources WHERE source = new.name AND kind = 'signal')
    BEGIN
        INSERT INTO trigger_occurrences (identity, trigger, source, data)
        SELECT identity, trigger, source, new.payload FROM trigger_sources
        WHERE source = new.name AND kind = 'signal';
        DELETE FROM signal_cursors WHERE name = new.name AND consumer = 'triggers';
        INSERT INTO signal_cursors VALUES (new.name, 'triggers', new.id);
    END""",
    """CREATE TRIGGER signal_trigger_added AFTER INSERT ON trigger_sources WHEN new.kind = 'signal'
    BEGIN
        INSERT INTO trigger_occurrences (identity, trigger, source, data)
        SELECT new.identity, new.trigger, new.source, payload FROM signals
        WHERE name = new.source
            AND id > (SELECT coalesce(max(position), 0) FROM signal_cursors WHERE name = new.source)
        ORDER BY id;
    END""",
    """CREATE TRIGGER job_finished AFTER UPDATE OF status ON runs
    WHEN new.job IS NOT NULL AND new.status IN ('succeeded', 'failed') AND new.status != old.status
    BEGIN
        INSERT INTO trigger_occurrences (identity, trigger, source, data)
        SELECT identity, trigger, source, new.id FROM trigger_sources
        WHERE source = new.identity AND kind IN (new.status, 'finished');
    END""",
    """CREATE TRIGGER files_arrived AFTER INSERT ON trigger_occurrences
    WHEN new.trigger LIKE 'file %'
    BEGIN
        INSERT OR REPLACE INTO trigger_files SELECT
            new.identity,
            json_extract(value, '$[0]'),
            json_extract(value, '$[1]'),
            json_extract(value, '$[2]'),
            json_extract(value, '$[3]'),
            NULL
        FROM json_each(new.data);
    END""",
    """CREATE TRIGGER trigger_removed AFTER DELETE ON trigger_sources
    BEGIN
        DELETE FROM trigger_occurrences
        WHERE identity = old.identity AND trigger = old.trigger AND source = old.source
            AND old.kind != 'file';
    END""",
)
