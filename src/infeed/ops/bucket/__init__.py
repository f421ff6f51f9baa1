"""`bucket_by_sequence_length`: batches of rows that are about equally long."""
