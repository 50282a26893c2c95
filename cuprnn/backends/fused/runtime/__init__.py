"""Compiling, launching and cuBLAS: all that touches a GPU."""
