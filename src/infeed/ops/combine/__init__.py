"""Operators that combine several inputs, or several passes over one."""
