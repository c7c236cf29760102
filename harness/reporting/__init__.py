"""From a sweep's run folders to findings, in files and in W&B. Nothing here imports torch."""
