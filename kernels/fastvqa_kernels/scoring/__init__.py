"""Passes over logits at inference: the best class, log-odds, moments, and a mixture of two heads.

On a CPU, each is one C++ kernel that reads a row once. A call that wants a gradient, is compiled, or is on a GPU runs
in plain PyTorch. Logits in half precision give results in float32.
"""
