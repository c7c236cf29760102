"""What frozen models and frozen layers compute, kept on disk for later epochs and for other runs."""
