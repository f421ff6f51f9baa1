"""One operator a module: its frozen plan node, beside its block stream."""
