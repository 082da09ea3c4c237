"""What the Arrow implementations of operators share. Nothing here imports pyarrow."""
