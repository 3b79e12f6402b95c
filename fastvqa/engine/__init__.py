"""The training loop with its step, optimiser, batches and checkpoints."""
