"""Parsing and writing `tf.train.Example` records."""
