"""Sources of rows from Python data."""
