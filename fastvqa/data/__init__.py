"""Reading, storing and batching questions and images."""
