"""Hyperparameter search: tuning one key on a grid, and random search, TPE and pruning through Optuna."""
