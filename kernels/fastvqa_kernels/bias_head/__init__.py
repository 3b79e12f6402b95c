"""RMLVQA's bias head: a cross-entropy and an instance margin from one product."""
