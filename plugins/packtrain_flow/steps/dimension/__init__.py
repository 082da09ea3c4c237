"""The `dimension` step, which loads a slowly changing dimension."""
