"""Benchmarks of speed, memory, accuracy and risk. The scripts write their tables into docs/."""
