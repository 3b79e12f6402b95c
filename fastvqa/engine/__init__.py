"""The training engine: the loop with its step, optimiser, batches and checkpoints.

Four names train a model on tensors of your own, with no prepared data and no run folder. docs/engine.md shows them.
`trainer.py` is the place to start reading, since it joins the other modules.
"""

from fastvqa.engine.fitting import build_model, fit, predict
from fastvqa.engine.tensor_data import TensorData

__all__ = ["TensorData", "build_model", "fit", "predict"]
