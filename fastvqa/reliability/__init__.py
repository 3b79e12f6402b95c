"""How far a trained model's answers can be trusted, and the metrics that measure it.

Where to start reading:

- `scorer`: from a model's features to its answers and their confidence. It ties most of the rest together.
- `calibration/` and `correctness_model`: the kinds of `--calibration`, which give the confidence.
- `risk`: the thresholds behind the risk guarantee of `--risk`.
- `val_split`: how val is divided, so that those thresholds are tested on questions that chose nothing.
- `leakage/`: which questions overlap the training data, and so may not test them.
- `out_of_distribution` and `extractor_check`: which inputs are unlike the training data.
- `retrieval` and `retrieval_weight`: the retrieval head, for rare answers.
- `rank` and `ensemble`: the choice of GLEN's rank, for our models and for anyone's classifiers.
- `brier`: the score by which val chooses that rank, and the retrieval head's weight.
- `calibrator`: calibration and the risk guarantee for the answers of any other model.
"""
