"""The layers of a frozen transformer."""
