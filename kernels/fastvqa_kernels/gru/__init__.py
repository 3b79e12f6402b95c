"""A GRU that skips padding and shares prefixes."""
