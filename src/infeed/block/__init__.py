"""Blocks of rows, stored by column, and the kernels that move their bytes."""
