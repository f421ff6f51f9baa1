"""The contracts between operators: plan nodes, block streams and their context."""
