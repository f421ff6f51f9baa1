"""Shuffling."""
