"""A GRU that skips padding and, on a CPU, shares the steps of sequences that begin alike."""
