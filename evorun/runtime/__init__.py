"""Execution: a search's budget and context, local worker processes and the Dask backend."""
