"""The parts of `benchmark_trl.py`."""
