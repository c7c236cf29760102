"""What a run reports: terminal, log, metrics, W&B and plots."""
