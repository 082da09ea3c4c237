"""The code that runs on a Dask worker."""
