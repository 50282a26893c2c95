"""What `cuprnn bench` does. Internal: the command and its JSON are the interface.

A `workload` is data and its exact results. A contender (`own`, `direct`, `pytorch`, `torch_loop`, `jitted`,
`onnx_runtime`) turns one into a `Runner`, which `measure` checks and times. The suites (`suites`, `jobs`,
`changing`, `cells`, `frameworks`, `cpu`) go through them, and `tables` and `plot` show the report.
"""
