"""Every source and operator, through every interface, at three sizes, beside the peers that have it."""
