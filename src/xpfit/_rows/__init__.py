"""Passes over the rows. Each reads them block by block, and leaves only small matrices."""
