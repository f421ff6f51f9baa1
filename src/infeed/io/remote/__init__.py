"""Remote objects, over HTTP and fsspec."""
