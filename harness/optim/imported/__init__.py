"""Optimizers from other libraries, or from the user's own code, which a config names by `_target_`."""
