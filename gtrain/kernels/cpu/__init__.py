"""Compiled kernels for the CPU. They check nothing: `ops` does."""
