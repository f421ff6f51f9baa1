"""Operators that keep some rows and drop the others."""
