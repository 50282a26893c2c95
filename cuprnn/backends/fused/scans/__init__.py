"""A layer as a `Scan`, for any cell in any type on any card.

layer     one pass: what it launches. `arrays` says where those hand things to each other
outer     the levels before and after the time loop
blocks    the time loop in which a block owns a sequence, or a slice of one
grid      the one in which all blocks share each step. `loop` and `private` serve both
mapping   which thread takes which element of a nest; `tiles` is the same for a GEMM
code      nests as the structs that `kernels/scan/` runs
"""
