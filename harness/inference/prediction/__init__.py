"""`harness predict`, which runs a model on each row of a file."""
