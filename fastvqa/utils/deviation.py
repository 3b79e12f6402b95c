"""The standard deviation by which a channel of features is divided when it is standardised."""

from torch import Tensor

_FLOOR = 0.1  # as a fraction of the mean deviation over all channels


def floor_deviation(deviation: Tensor, epsilon: float = 0.0) -> Tensor:
    """Raise each channel's standard deviation [D] to at least a tenth of their mean, plus `epsilon`.

    Without a floor, a channel that is nearly constant in the training data would explode on new data.
    """
    return deviation.clamp_min(_FLOOR * deviation.mean() + epsilon)
