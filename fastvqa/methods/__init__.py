"""Methods: the heads, losses and probabilities on top of a backbone. GLEN is an ensemble of any of them."""

from fastvqa.methods.adavqa import AdaVQA
from fastvqa.methods.base import Method
from fastvqa.methods.baseline import Baseline, Focal
from fastvqa.methods.rmlvqa import RMLVQA

METHODS: dict[str, type[Method]] = {"baseline": Baseline, "focal": Focal, "adavqa": AdaVQA, "rmlvqa": RMLVQA}
