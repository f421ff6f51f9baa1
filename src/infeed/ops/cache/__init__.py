"""`cache`: keeping the rows of a whole pass, in memory or in a file."""
