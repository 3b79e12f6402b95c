"""What the operator families share."""
