"""The schema of the state file. Never edit a released migration: append a new one."""

from packtrain.state.migrations import (
    v1_initial,
    v2_open_runs,
    v3_run_queue,
    v4_subscriptions,
    v5_coordination,
    v6_triggers,
)

APPLICATION_ID = int.from_bytes(b"pktr")

MIGRATIONS = (
    v1_initial.STATEMENTS,
    v2_open_runs.STATEMENTS,
    v3_run_queue.STATEMENTS,
    v4_subscriptions.STATEMENTS,
    v5_coordination.STATEMENTS,
    v6_triggers.STATEMENTS,
)
