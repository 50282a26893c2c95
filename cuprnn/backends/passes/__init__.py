"""A pass is a list of operations on named buffers. Every back end starts from the same one.

ir.py           what a pass is, and how it prints
build.py        a task's pass: depth, directions, merging, dropout, packing and the tape
outer.py        the graphs of the operations around a time loop
rewrites/       a pass to a faster one, one trick each
place.py        an offset for each buffer, by their lifetimes
interpreter.py  runs any pass on NumPy or CuPy, with `operands.py`, `time_loop.py` and `scan.py`
stepping.py     the loop over the steps that those two share
"""
