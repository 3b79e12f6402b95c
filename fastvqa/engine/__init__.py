"""The training engine: the loop with its step, optimiser, batches and checkpoints.

Four names train a model on tensors of your own, with no prepared data and no run folder.
docs/how-to/tensors.md shows them. Start reading at `trainer.py`, which joins the other modules.
"""

from fastvqa.engine.fitting import build_model, fit, predict
from fastvqa.engine.tensor_data import TensorData

__all__ = ["TensorData", "build_model", "fit", "predict"]
