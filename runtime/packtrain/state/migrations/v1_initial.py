"""Format 1: the journal, its index of runs, schedules, the catalog and the outbox."""

STATEMENTS: tuple[str, ...] = (
    """CREATE TABLE journal (
        id INTEGER PRIMARY KEY,
        run TEXT NOT NULL,
        event TEXT NOT NULL,
        body TEXT NOT NULL
    )""",
    "CREATE INDEX journal_by_run ON journal (run)",
    # Path prefixes and the view that expands them: see `journal.path_compression`.
    """CREATE TABLE stems (
        run TEXT NOT NULL,
        mark TEXT NOT NULL,
        stem TEXT NOT NULL,
        UNIQUE (run, mark)
    )""",
    """CREATE VIEW unabridged AS SELECT id, run, event, CASE WHEN instr(body, '…') THEN (
        WITH RECURSIVE steps (text) AS (
            SELECT journal.body
            UNION ALL
            SELECT replace(text, mark, stem) FROM steps, stems
            WHERE stems.run = journal.run AND mark = substr(text, instr(text, '…'), 17)
        )
        SELECT text FROM steps WHERE NOT instr(text, '…')
    ) ELSE body END AS body FROM journal""",
    # An index of the journal. Triggers maintain it, so that a commit is one statement.
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        project TEXT NOT NULL,
        package TEXT NOT NULL,
        job TEXT,
        version INTEGER,
        identity TEXT NOT NULL,
        inputs TEXT NOT NULL,
        trigger TEXT NOT NULL,
        scheduled REAL NOT NULL,
        owner TEXT NOT NULL,
        attempt INTEGER NOT NULL,
        started REAL NOT NULL,
        finished REAL,
        status TEXT NOT NULL,
        error TEXT
    )""",
    "CREATE INDEX runs_by_identity ON runs (identity, status)",
    "CREATE INDEX runs_by_firing ON runs (identity, scheduled) WHERE trigger = 'schedule'",
    "CREATE INDEX runs_by_status ON runs (status)",
    # Runs whose final notification is not yet in the outbox, so that it survives a crash.
    "CREATE TABLE unannounced (run TEXT PRIMARY KEY) WITHOUT ROWID",
    """CREATE TABLE cursors (
        identity TEXT PRIMARY KEY,
        schedules TEXT NOT NULL,
        time REAL NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE skips (
        id INTEGER PRIMARY KEY,
        identity TEXT NOT NULL,
        project TEXT NOT NULL,
        job TEXT NOT NULL,
        first REAL NOT NULL,
        last REAL NOT NULL,
        reason TEXT NOT NULL
    )""",
    """CREATE TABLE versions (
        project TEXT NOT NULL,
        number INTEGER NOT NULL,
        digest TEXT NOT NULL,
        folder TEXT NOT NULL,
        env TEXT,
        deployed REAL NOT NULL,
        activated INTEGER NOT NULL,
        files BLOB NOT NULL,
        PRIMARY KEY (project, number)
    )""",
    "CREATE INDEX versions_by_activation ON versions (project, activated)",
    """CREATE TABLE outbox (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        run TEXT NOT NULL,
        notification TEXT NOT NULL,
        channel TEXT NOT NULL,
        subject TEXT NOT NULL,
        content TEXT NOT NULL,
        fold TEXT,
        repeats INTEGER NOT NULL,
        status TEXT NOT NULL,
        tries INTEGER NOT NULL DEFAULT 0,
        error TEXT,
        created REAL NOT NULL,
        due REAL NOT NULL
    )""",
    "CREATE INDEX outbox_by_status ON outbox (status)",
    "CREATE INDEX outbox_by_fold ON outbox (fold, created)",
    "CREATE TABLE mutes (identity TEXT PRIMARY KEY, until REAL NOT NULL) WITHOUT ROWID",
    "CREATE TABLE pauses (identity TEXT PRIMARY KEY) WITHOUT ROWID",
    """CREATE TRIGGER skipped AFTER INSERT ON skips
    BEGIN
        UPDATE cursors SET time = new.last WHERE identity = new.identity;
    END""",
    """CREATE TRIGGER pruned AFTER DELETE ON runs
    BEGIN
        DELETE FROM stems WHERE run = old.id;
    END""",
    """CREATE TRIGGER fired AFTER INSERT ON runs WHEN new.trigger = 'schedule'
    BEGIN
        UPDATE cursors SET time = new.scheduled WHERE identity = new.identity;
    END""",
    """CREATE TRIGGER run_started AFTER INSERT ON journal WHEN new.event = 'run_started'
    BEGIN
        INSERT INTO runs (
            id, project, package, job, version, identity, inputs, trigger, scheduled, owner,
            attempt, started, status
        ) VALUES (
            new.run,
            json_extract(new.body, '$.project'),
            json_extract(new.body, '$.path'),
            json_extract(new.body, '$.job'),
            json_extract(new.body, '$.request.version'),
            json_extract(new.body, '$.request.identity'),
            json_extract(new.body, '$.request.inputs'),
            json_extract(new.body, '$.request.trigger'),
            json_extract(new.body, '$.request.firing'),
            json_extract(new.body, '$.request.owner'),
            coalesce(json_extract(new.body, '$.attempt'), 1),
            json_extract(new.body, '$.time'),
            'running'
        )
        ON CONFLICT (id) DO UPDATE SET
            version = excluded.version, owner = excluded.owner, attempt = excluded.attempt,
            status = 'running', finished = NULL, error = NULL;
        INSERT OR IGNORE INTO unannounced
        SELECT new.run WHERE json_extract(new.body, '$.request.notifies');
    END""",
    """CREATE TRIGGER run_finished AFTER INSERT ON journal WHEN new.event = 'run_finished'
    BEGIN
        UPDATE runs SET
            status = json_extract(new.body, '$.status'),
            finished = json_extract(new.body, '$.time'),
            error = json_extract(new.body, '$.error')
        WHERE id = new.run;
    END""",
)
