"""Format 3: queued, waiting and cancelling runs, and idempotency keys."""

STATEMENTS: tuple[str, ...] = (
    # The journal row of the `run_queued` event, until the run starts or ends.
    "ALTER TABLE runs ADD COLUMN queue_position INTEGER",
    # The number of attempts that continued a waiting run.
    "ALTER TABLE runs ADD COLUMN suspension_count INTEGER NOT NULL DEFAULT 0",
    # The check for late runs reads this each second, however many runs without a job are waiting.
    "CREATE INDEX job_runs_by_status ON runs (status) WHERE job IS NOT NULL",
    "CREATE INDEX queued_runs ON runs (queue_position) WHERE queue_position IS NOT NULL",
    # A run can have several keys, since a checkpoint resumes it for a new request.
    """CREATE TABLE idempotency_keys (
        key TEXT PRIMARY KEY,
        run TEXT NOT NULL,
        request_digest TEXT
    ) WITHOUT ROWID""",
    "CREATE INDEX idempotency_keys_by_run ON idempotency_keys (run)",
    """CREATE TRIGGER idempotency_keys_pruned AFTER DELETE ON runs
    BEGIN
        DELETE FROM idempotency_keys WHERE run = old.id;
    END""",
    # A run that has not started has attempt 0. `is_superseded` keeps it out of its job's open
    # runs until it starts. No lock file has the name 'none'.
    """CREATE TRIGGER run_queued AFTER INSERT ON journal WHEN new.event = 'run_queued'
    BEGIN
        INSERT INTO runs (
            id, project, package, job, version, identity, inputs, trigger, scheduled, owner,
            attempt, started, status, is_superseded, queue_position
        ) VALUES (
            new.run,
            json_extract(new.body, '$.project'),
            json_extract(new.body, '$.path'),
            json_extract(new.body, '$.job'),
            json_extract(new.body, '$.request.version'),
            json_extract(new.body, '$.request.identity'),
            '',
            json_extract(new.body, '$.request.trigger'),
            json_extract(new.body, '$.request.firing'),
            'none',
            0,
            json_extract(new.body, '$.time'),
            'queued',
            1,
            new.id
        )
        ON CONFLICT (id) DO UPDATE SET
            status = 'queued', owner = 'none', queue_position = new.id, finished = NULL,
            error = NULL, suspension_count = suspension_count + (status = 'waiting');
        INSERT OR IGNORE INTO unannounced
        SELECT new.run WHERE json_extract(new.body, '$.request.notifies');
    END""",
    # A queued firing advances its job's cursor, as `job_run_started` does for any other.
    """CREATE TRIGGER firing_queued AFTER INSERT ON runs
    WHEN new.attempt = 0 AND new.trigger = 'schedule'
    BEGIN
        UPDATE cursors SET
            time = iif(pending = new.scheduled, time, new.scheduled),
            pending = nullif(pending, new.scheduled)
        WHERE identity = new.identity;
    END""",
    """CREATE TRIGGER idempotency_key_used AFTER INSERT ON journal
    WHEN new.event IN ('run_queued', 'run_started')
        AND json_extract(new.body, '$.request.idempotency_key') IS NOT NULL
    BEGIN
        INSERT OR REPLACE INTO idempotency_keys (key, run, request_digest) VALUES (
            json_extract(new.body, '$.request.idempotency_key'),
            new.run,
            json_extract(new.body, '$.request.request_digest')
        );
    END""",
    # `number` orders runs by their start, so a queued run is renumbered if another run of its
    # identity has overtaken it.
    "DROP TRIGGER run_started",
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
            status = 'running', finished = NULL, error = NULL, queue_position = NULL,
            suspension_count = suspension_count + (status = 'waiting'),
            is_superseded = iif(attempt = 0, 0, is_superseded),
            package = iif(attempt = 0, excluded.package, package),
            inputs = iif(attempt = 0, excluded.inputs, inputs),
            started = iif(attempt = 0, excluded.started, started),
            number = iif(
                attempt = 0 AND EXISTS (
                    SELECT 1 FROM runs AS later NOT INDEXED WHERE later.number > runs.number
                    AND later.identity = runs.identity AND later.attempt > 0
                ),
                (SELECT max(number) + 1 FROM runs AS later),
                number
            );
        INSERT OR IGNORE INTO unannounced
        SELECT new.run WHERE json_extract(new.body, '$.request.notifies');
    END""",
    """CREATE TRIGGER run_status_changed AFTER INSERT ON journal
    WHEN new.event = 'run_status_changed'
    BEGIN
        UPDATE runs SET status = json_extract(new.body, '$.status')
        WHERE id = new.run AND status IN ('queued', 'running', 'waiting');
    END""",
    # An attempt that ends as 'waiting' leaves its run without an owner, and not finished. A
    # cancel request that it did not see stays in effect.
    "DROP TRIGGER run_finished",
    """CREATE TRIGGER run_finished AFTER INSERT ON journal WHEN new.event = 'run_finished'
    BEGIN
        UPDATE runs SET
            status = json_extract(new.body, '$.status'),
            finished = coalesce(finished, json_extract(new.body, '$.time')),
            error = json_extract(new.body, '$.error'),
            queue_position = NULL
        WHERE id = new.run AND json_extract(new.body, '$.status') != 'waiting';
        UPDATE runs SET status = iif(status = 'cancelling', status, 'waiting'), owner = 'none'
        WHERE json_extract(new.body, '$.status') = 'waiting' AND id = new.run;
    END""",
)
