"""Attention of a question over the regions of its image."""
