"""The loop, the step and its batches."""
