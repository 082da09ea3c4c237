"""The code that runs in the parent process, which is a Dask client."""
