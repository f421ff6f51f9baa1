"""The reading code that several formats share."""
