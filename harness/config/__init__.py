"""From Hydra's files and overrides to typed settings. Nothing here imports torch."""
