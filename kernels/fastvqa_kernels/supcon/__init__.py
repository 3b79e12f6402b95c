"""The supervised contrastive loss, with one denominator for the whole batch."""
