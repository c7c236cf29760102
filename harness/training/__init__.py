"""One run: its parts, the loop and the executor."""
