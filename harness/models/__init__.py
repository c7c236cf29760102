"""Finding and loading models, and running them without padding."""
