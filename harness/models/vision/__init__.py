"""Models that see: a tower encodes an image's tiles, and a connector makes vectors of the features."""
