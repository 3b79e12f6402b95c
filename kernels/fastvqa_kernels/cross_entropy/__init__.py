"""Cross-entropy fused with the last layer: the plain loss, and the core of the margin loss."""
