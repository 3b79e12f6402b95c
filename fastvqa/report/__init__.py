"""Tables, charts, HTML pages and model cards, made from finished figures. Nothing here runs a model."""
