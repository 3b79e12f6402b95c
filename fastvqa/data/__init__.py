"""Questions, image features and batches, and the format in which prepared data is stored.

A `VQADataset` (`dataset`) holds splits of `Question`s and a `FeatureStore` (`store`) of their images. A `Vocabulary`
numbers the answers and the question types, and a `Collator` turns questions into a `Batch`. This package is part of the
core: it decodes no image, and reads none of the user's own files.
"""
