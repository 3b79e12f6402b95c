"""Calibrators, the bound on risk and prior correction."""
