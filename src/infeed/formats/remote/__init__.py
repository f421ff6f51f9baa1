"""Files in remote storage, through fsspec. Nothing here is imported until a URL is met."""
