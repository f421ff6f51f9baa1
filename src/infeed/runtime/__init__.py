"""The only owner of threads, processes and shared memory; tuning and statistics."""
