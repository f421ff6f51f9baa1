"""The operators that sharding rules add: they turn a plan's batches into one worker's training steps."""
