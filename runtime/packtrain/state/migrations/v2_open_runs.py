"""Format 2: a job's unfinished runs, and the ownership of schedules."""

STATEMENTS: tuple[str, ...] = (
    # A job's unfinished run is open until it succeeds, is abandoned, or is superseded by a
    # later run, which lists it in `request.supersedes`.
    "ALTER TABLE runs ADD COLUMN is_superseded INTEGER NOT NULL DEFAULT 0",
    # In format 1 a new run ignored earlier ones. It supersedes them, unless they have a commit
    # and it has neither succeeded nor committed.
    """WITH job_runs AS MATERIALIZED (
        SELECT number, identity, status = 'succeeded' OR EXISTS (
            SELECT 1 FROM journal WHERE run = runs.id AND event = 'commit_started'
        ) AS has_effects FROM runs WHERE job IS NOT NULL
    )
    UPDATE runs SET is_superseded = 1 WHERE status != 'succeeded' AND number IN (
        SELECT number FROM job_runs JOIN (
            SELECT identity, max(number) AS last_number,
                max(number * has_effects) AS last_number_with_effects
            FROM job_runs GROUP BY identity
        ) USING (identity)
        WHERE number < last_number_with_effects OR (number < last_number AND NOT has_effects)
    )""",
    """CREATE INDEX open_job_runs ON runs (identity) WHERE job IS NOT NULL
        AND status NOT IN ('succeeded', 'abandoned', 'pruned') AND NOT is_superseded""",
    "CREATE INDEX runs_by_scheduled_time ON runs (identity, scheduled) WHERE job IS NOT NULL",
    "DROP INDEX runs_by_firing",
    # The last attempt that was reported as late.
    "ALTER TABLE runs ADD COLUMN late_attempt INTEGER NOT NULL DEFAULT 0",
    # The lock file of the one scheduler that fires the job.
    "ALTER TABLE cursors ADD COLUMN scheduler TEXT",
    # A firing that the cursor has passed, but that has neither started nor been skipped.
    "ALTER TABLE cursors ADD COLUMN pending REAL",
    "DROP TRIGGER skipped",
    """CREATE TRIGGER skipped AFTER INSERT ON skips
    BEGIN
        UPDATE cursors SET
            time = CASE WHEN pending = new.last THEN time ELSE new.last END,
            pending = nullif(pending, new.last)
        WHERE identity = new.identity;
    END""",
    "DROP TRIGGER fired",
    """CREATE TRIGGER job_run_started AFTER INSERT ON journal
    WHEN new.event = 'run_started' AND json_extract(new.body, '$.job') IS NOT NULL
    BEGIN
        UPDATE runs SET is_superseded = 0 WHERE id = new.run AND is_superseded;
        UPDATE runs SET is_superseded = 1
        WHERE id IN (SELECT value FROM json_each(new.body, '$.request.supersedes'));
        UPDATE cursors SET
            time = CASE WHEN pending = json_extract(new.body, '$.request.fire_time') THEN time
                ELSE json_extract(new.body, '$.request.fire_time') END,
            pending = nullif(pending, json_extract(new.body, '$.request.fire_time'))
        WHERE identity = json_extract(new.body, '$.request.identity')
            AND json_extract(new.body, '$.request.fire_time') IS NOT NULL;
    END""",
    "DROP TRIGGER run_finished",
    """CREATE TRIGGER run_finished AFTER INSERT ON journal WHEN new.event = 'run_finished'
    BEGIN
        UPDATE runs SET
            status = json_extract(new.body, '$.status'),
            finished = coalesce(finished, json_extract(new.body, '$.time')),
            error = json_extract(new.body, '$.error')
        WHERE id = new.run;
    END""",
)
