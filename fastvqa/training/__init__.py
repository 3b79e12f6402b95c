"""A training run: its loop, its steps and its optimiser."""
