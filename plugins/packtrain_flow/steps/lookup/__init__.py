"""The `lookup` step, and the reference index that it shares with the `changes` step."""
