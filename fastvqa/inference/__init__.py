"""A trained model: loading it, scoring it and asking it questions."""
