"""Answering new questions with a finished run, and exporting it as a folder or for ONNX Runtime."""
