"""Runs the C++ kernels as other processors would, on any x86-64 processor with AVX2. It shows no speed."""
