"""Distributionally robust reweighting: worst cases and projections within a χ² ball, and the KL-weighted loss."""
