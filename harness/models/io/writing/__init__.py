"""Writing a trained model or adapter to a folder."""
