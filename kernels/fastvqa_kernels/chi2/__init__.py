"""Worst cases and projections within a χ² ball, and the KL-weighted loss."""
