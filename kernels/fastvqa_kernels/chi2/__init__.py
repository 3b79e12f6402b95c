"""Worst cases and projections within a χ² ball."""
