"""Rules that rewrite one plan into another."""
