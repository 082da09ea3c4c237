"""Evaluation of expressions over batches."""
