"""What `test_frameworks.py` runs in child processes, with the real frameworks."""
