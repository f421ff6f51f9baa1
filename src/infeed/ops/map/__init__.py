"""Operators that call a function on each row."""
