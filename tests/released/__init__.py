"""States and cache files that the first release saved. They must open and give the same rows for good."""
