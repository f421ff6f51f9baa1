"""Running an epoch, and saving and loading its state."""
