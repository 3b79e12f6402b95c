"""Dropout that is quick on a CPU."""
