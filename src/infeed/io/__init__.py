"""Bytes: finding, opening and fetching local and remote files."""
