"""What the operator families share: the choice of a back end, checks, registration with torch and kernel helpers."""
