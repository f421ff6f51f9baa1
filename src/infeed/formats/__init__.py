"""One file format a module, and what they share: finding, opening and decompressing files."""
