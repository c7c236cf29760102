"""Sweeps whose runs come in waves, because the later ones follow from the results of the earlier."""
