"""What saving and restoring cost, on ten times the tokens workload."""
