"""Compile a plan, deliver its rows, save and load its state."""
