"""Folders prepared by TensorFlow Datasets."""
