"""Low-rank heads, whose logits are z @ u @ v + bias, and ensembles of them."""
