"""Faster forward and backward passes for common layers. Weights and their names stay as they are."""
