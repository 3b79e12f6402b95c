"""Finding related questions, so that none is in two splits, and the overlap of any data with what a run trained on."""
