"""Operators that make, cut and undo batches."""
