"""Decoding images, and cropping and resizing them on the way."""
