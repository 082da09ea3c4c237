"""Batches, columns, keys and type conversion: the data that the steps of a flow operate on."""
