"""Calibration, the risk guarantee, out-of-distribution and leakage checks, the retrieval head and the metrics."""
