"""What a run stores, and opening stored runs and data."""
