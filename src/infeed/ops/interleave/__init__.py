"""Interleave: a dataset for each input row, and their rows merged."""
