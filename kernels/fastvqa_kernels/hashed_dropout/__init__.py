"""Dropout that is quick on a CPU, because its mask is a hash of one seed."""
