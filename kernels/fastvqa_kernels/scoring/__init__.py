"""Passes over logits at inference: the best class, log-odds, moments, and a mixture of two heads."""
