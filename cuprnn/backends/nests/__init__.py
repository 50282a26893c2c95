"""A scan's graphs as loop nests, for the back ends that generate code.

    gemms     which contractions are GEMMs, and their operands as plain matrices
    fusion    which values go through memory, and which share a nest
    scalars   one element of a nest, as loads and arithmetic; `indices` says where each load is
    slices    an axis along which a loop's body never mixes

Every array is dense. Its first axis is its rows, if it has any.
"""
