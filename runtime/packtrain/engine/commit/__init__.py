"""The commit protocol, which makes one database transaction and any file changes atomic.

1. Prepare: each participant makes its work durable, and checks that it can commit.
2. Record: `CommitStarted` stores the database's receipt and the file changes in the journal.
3. Decide: the database commits. Without a database, the record is the decision.
4. Apply: the file changes are committed, and `CommitFinished` is published.

After a crash between steps 2 and 4, `commit_recovery` asks the database for the decision and
repeats step 4.
"""
