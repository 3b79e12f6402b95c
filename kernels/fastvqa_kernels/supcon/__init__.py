"""The supervised contrastive term with one denominator for the whole batch."""
