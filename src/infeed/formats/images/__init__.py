"""Decoding JPEG, PNG and WebP images, and cropping and resizing them on the way."""
