"""From files to batches: read, normalise, render, cache, split, order."""
