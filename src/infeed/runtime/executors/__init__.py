"""Running functions in worker processes and on Ray."""
