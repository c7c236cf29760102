"""Using what a run has trained: loading it, talking to it, and exporting it."""
