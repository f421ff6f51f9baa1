"""Operators that give one worker its rows of each training step."""
