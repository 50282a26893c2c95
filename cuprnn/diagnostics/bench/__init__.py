"""What `cuprnn bench` does. Internal: the command and its JSON are the interface.

A `workload` is data and its exact results; a contender (`own`, `direct`, `pytorch`) turns one into a
`Runner`; `measure` checks and times that; `suites` go through them all; `tables` and `plot` show the report.
"""
