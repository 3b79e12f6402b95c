"""The Adamax update, and the optimiser that fuses it or AdamW with all else that a step does to the weights."""
