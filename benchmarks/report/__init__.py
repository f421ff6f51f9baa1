"""Turns the file of results into the generated parts of the docs. Run `python -m benchmarks.report`."""
