"""What we keep on disk: run folders, checkpoints and caches."""
