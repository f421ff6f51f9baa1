"""`bucket_by_sequence_length` and `batch_by_size`: batches of rows that are about equally long."""
