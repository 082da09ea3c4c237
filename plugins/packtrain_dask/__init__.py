"""Runs child packages on a Dask cluster."""
