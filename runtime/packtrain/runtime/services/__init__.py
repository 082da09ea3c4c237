"""Operations other than running: deployment, notifications, and cleanup of unfinished runs."""
