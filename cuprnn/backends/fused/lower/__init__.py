"""A pass as launches. It needs no GPU, and compiles nothing.

lowered.py      the result: the launches, with a place for each buffer
operations.py   which launches each kind of operation becomes
scope.py        where buffers lie, as an operation sees them
moves.py        rows.cu: the copies between layers, the parameters joined, and the flags
outer.py        the work around a time loop, in cuBLAS and outer.cu; or in `grouped.py` and `float32_gemm.py`
seal.py         the checksums of what a tape borrows
persistent.py   the time loops, with `tiled.py`
scan.py         a scan, with all that is around its time loop; `scan_products.py` has its GEMMs
"""
