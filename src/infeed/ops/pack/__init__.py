"""`pack`: several short sequences in each row of a fixed length."""
