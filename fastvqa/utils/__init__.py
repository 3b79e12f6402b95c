"""Errors, files, the console, processes and CUDA streams: plumbing that knows nothing of VQA."""
