"""Whole jobs on a run."""
