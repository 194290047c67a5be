"""Data that is not in memory all at once: chunks, Dask collections, and their moments."""
