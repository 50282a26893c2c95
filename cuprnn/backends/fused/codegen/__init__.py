"""From a cell's graphs to the header `generated.cuh`. It needs no GPU.

    scalar.py       one element of a matrix, as C++
    stores.py       stages of stores, for outer.cu
    blocks.py       a loop as blocks of hidden units: its GEMM phases, and what its tape keeps
    cell.py         one iteration of the persistent loop, or of the step kernel
    feeds.py        the input GEMM inside a loop
    tiled.py        what else the tiled loop needs to know
    statements.py   one of an iteration's two steps

Only numbers and the names in `operations.ELEMENTWISE` reach the text, so a stored trace cannot inject code.
"""
