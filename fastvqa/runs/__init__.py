"""Run folders, their migrations, and whole jobs on them: training, scoring and recalibrating."""
