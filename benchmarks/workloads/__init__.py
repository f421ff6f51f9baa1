"""Each module here has a list `WORKLOADS`, and imports a peer only inside the side that uses it."""
