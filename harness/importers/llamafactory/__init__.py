"""Converting the training configs of LLaMA-Factory."""
