"""What `cuprnn bench` does. Internal: the command and its JSON are the interface.

suites/      each names its cases, its contenders and the columns of its tables
registry     the suites by their flags
contenders/  each turns a workload into something to run
workload     a case's data, and its exact results
recurrences  the research cells that `--cells` times
harness      checks and times every contender, and watches its `memory`
report       the outcomes and their JSON, which `table` and `plot` show
"""
