"""Vectorized conversion between text and typed Arrow arrays."""
