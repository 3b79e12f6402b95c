"""Angular margins."""
