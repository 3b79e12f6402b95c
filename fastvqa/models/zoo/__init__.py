"""The backbones other than UpDn. Each is imported only when a run names it."""
