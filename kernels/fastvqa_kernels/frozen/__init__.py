"""The layers of a frozen transformer, for inference."""
