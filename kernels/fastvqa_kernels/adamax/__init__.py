"""The Adamax update, fused with gradient scaling."""
