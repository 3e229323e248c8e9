"""Logged episodes: in memory, in the HDF5 file and in the journal, and their counts."""
