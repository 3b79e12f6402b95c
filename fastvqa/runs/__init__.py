"""Run folders, their migrations, and whole jobs on them: training, scoring and recalibrating.

A run is one trained model in a folder, with its config, its calibration and its metrics.

- What a run stores: `folder`, `config`, `fingerprints` and, for earlier releases, `migrations`.
- Preparing data, which may take its encoder from a run: `preparing`.
- Making a run: `starting` decides what to do, and calls `training` or `more_epochs`. `finishing` scores the result.
- Using a run: `trained` loads the model and answers questions, and `evaluator` pairs it with a data set.
"""
