"""The fluent, immutable facade: argument checks and docstrings."""
