"""The state of a run as derived from its events, which drives retries and resumes."""
