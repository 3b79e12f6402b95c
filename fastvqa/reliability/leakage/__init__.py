"""Keeps related images from leaking between training and evaluation.

Questions about related images form a group: copies, near-copies, and the images of one subject, such as a patient.

- `grouping` finds the groups within a data set, with `near_copies`, `tight_groups` and `spanning_tree`.
- `fingerprints` records what a run was trained and calibrated on.
- `check` compares any questions with that record.
"""
