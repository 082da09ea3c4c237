"""Format 5: signals, waits and pools. `packtrain.state.coordination` reads and writes them."""

STATEMENTS: tuple[str, ...] = (
    # `payload` is JSON: an encoded mapping, or the ciphertext of one as a string.
    """CREATE TABLE signals (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL,
        key TEXT,
        payload TEXT NOT NULL,
        created REAL NOT NULL
    )""",
    "CREATE INDEX signals_by_name ON signals (name)",
    "CREATE UNIQUE INDEX signals_by_key ON signals (name, key) WHERE key IS NOT NULL",
    # The last signal that each consumer has received. A consumer is one task of a job or package.
    """CREATE TABLE signal_cursors (
        name TEXT NOT NULL,
        consumer TEXT NOT NULL,
        position INTEGER NOT NULL,
        PRIMARY KEY (name, consumer)
    ) WITHOUT ROWID""",
    # `signal` is NULL for an approval. `outcome` is NULL while the wait is pending. `due` is when
    # its run must continue: 0 if it has an outcome, else its deadline, and NULL after it has ended.
    """CREATE TABLE waits (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        run TEXT NOT NULL,
        path TEXT NOT NULL,
        signal TEXT,
        consumer TEXT,
        message TEXT,
        started REAL NOT NULL,
        due REAL,
        outcome TEXT,
        signal_id INTEGER,
        value TEXT,
        resolved REAL
    )""",
    "CREATE INDEX waits_by_run ON waits (run, path)",
    "CREATE INDEX waits_by_due_time ON waits (due) WHERE due IS NOT NULL",
    "CREATE INDEX pending_waits ON waits (signal, consumer) WHERE outcome IS NULL",
    # A request holds a slot while fewer than `size` requests of its pool precede it.
    # `blocked_holders` lists the requests that cannot be released until this one is granted.
    """CREATE TABLE pool_requests (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        pool TEXT NOT NULL,
        size INTEGER NOT NULL,
        owner TEXT NOT NULL,
        run TEXT NOT NULL,
        path TEXT NOT NULL,
        blocked_holders TEXT NOT NULL
    )""",
    "CREATE INDEX pool_requests_by_pool ON pool_requests (pool)",
    """CREATE TRIGGER signal_sent AFTER INSERT ON journal WHEN new.event = 'signal_sent'
    BEGIN
        INSERT OR IGNORE INTO signals (name, key, payload, created) VALUES (
            json_extract(new.body, '$.name'),
            json_extract(new.body, '$.key'),
            coalesce(json_extract(new.body, '$.value'), '{}'),
            json_extract(new.body, '$.time')
        );
    END""",
    # A new signal goes to the oldest pending wait of each consumer.
    """CREATE TRIGGER signal_stored AFTER INSERT ON signals
    BEGIN
        UPDATE waits SET signal_id = new.id WHERE number IN (
            SELECT min(number) FROM waits
            WHERE signal = new.name AND outcome IS NULL AND (due IS NULL OR due > new.created)
            GROUP BY consumer
        );
    END""",
    """CREATE TRIGGER signal_assigned AFTER UPDATE OF signal_id ON waits
    WHEN new.signal_id IS NOT NULL
    BEGIN
        UPDATE waits SET outcome = 'signal', due = 0, (value, resolved) = (
            SELECT payload, created FROM signals WHERE id = new.signal_id
        ) WHERE number = new.number;
        UPDATE signal_cursors SET position = new.signal_id
        WHERE name = new.signal AND consumer = new.consumer;
    END""",
    # A wait that a resume continues has the same id, and keeps its outcome and its position.
    """CREATE TRIGGER wait_started AFTER INSERT ON journal WHEN new.event = 'wait_started'
    BEGIN
        DELETE FROM waits WHERE run = new.run AND path = json_extract(new.body, '$.path')
            AND id != json_extract(new.body, '$.wait_id');
        INSERT INTO waits (id, run, path, signal, consumer, message, started, due) VALUES (
            json_extract(new.body, '$.wait_id'),
            new.run,
            json_extract(new.body, '$.path'),
            json_extract(new.body, '$.signal'),
            coalesce((SELECT identity FROM runs WHERE id = new.run), '') || ' '
                || json_extract(new.body, '$.static_path'),
            json_extract(new.body, '$.message'),
            json_extract(new.body, '$.time'),
            json_extract(new.body, '$.deadline')
        )
        ON CONFLICT (id) DO UPDATE SET due = CASE WHEN outcome IS NULL THEN excluded.due ELSE 0 END;
    END""",
    # A new consumer skips the signals that were sent before its run and that another has received.
    """CREATE TRIGGER signal_awaited AFTER INSERT ON waits WHEN new.signal IS NOT NULL
    BEGIN
        INSERT INTO signal_cursors SELECT new.signal, new.consumer, (
            SELECT coalesce(max(id), 0) FROM signals WHERE name = new.signal
                AND id <= (SELECT max(position) FROM signal_cursors WHERE name = new.signal)
                AND created < coalesce((SELECT started FROM runs WHERE id = new.run), new.started)
        ) WHERE NOT EXISTS (
            SELECT 1 FROM signal_cursors WHERE name = new.signal AND consumer = new.consumer
        );
        UPDATE waits SET signal_id = (
            SELECT min(id) FROM signals WHERE name = new.signal AND id > (
                SELECT position FROM signal_cursors
                WHERE name = new.signal AND consumer = new.consumer
            )
        ) WHERE number = new.number;
    END""",
    # A signal or decision stays with its wait, since a resume may still need it.
    """CREATE TRIGGER wait_ended AFTER INSERT ON journal WHEN new.event = 'wait_ended'
    BEGIN
        DELETE FROM waits WHERE id = json_extract(new.body, '$.wait_id')
            AND coalesce(outcome, 'timeout') = 'timeout';
        UPDATE waits SET due = NULL WHERE id = json_extract(new.body, '$.wait_id');
    END""",
    """CREATE TRIGGER waits_withdrawn AFTER UPDATE OF status, is_superseded ON runs
    WHEN new.status IN ('failed', 'cancelled', 'abandoned') OR new.is_superseded
    BEGIN
        DELETE FROM waits WHERE run = new.id AND coalesce(outcome, 'timeout') = 'timeout';
        UPDATE waits SET due = NULL WHERE run = new.id;
    END""",
    """CREATE TRIGGER waits_pruned AFTER DELETE ON runs
    BEGIN
        DELETE FROM waits WHERE run = old.id;
    END""",
)
