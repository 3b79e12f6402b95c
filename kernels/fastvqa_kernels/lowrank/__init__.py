"""Low-rank heads and their ensembles."""
