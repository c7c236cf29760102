"""Training a model to embed texts."""
