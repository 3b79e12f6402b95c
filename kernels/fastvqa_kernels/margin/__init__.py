"""Angular margins: ArcFace, CosFace, and the margins by class of RMLVQA and AdaVQA."""
