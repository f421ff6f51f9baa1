"""Windows of rows, as datasets or as batches: `window`, `batch(shift=)` and `group_by_window`."""
