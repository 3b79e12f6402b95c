"""The Adamax update, and an optimiser that fuses Adamax or AdamW with everything else that a step does to weights."""
