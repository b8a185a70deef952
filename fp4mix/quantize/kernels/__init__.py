"""Compiled loops: numba on a CPU, Triton on a GPU."""
