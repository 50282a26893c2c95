"""From a cell's `step` to the graphs that back ends run. There is no device code here.

    tracer    runs `step` on stand-ins for arrays, and gives a `Step`, which `stored` turns into data
    matrices  turns a trace of few pieces into matrices; `nesting` names the parameters of inner cells
    graph     the nodes that a step is made of, and `operations`, what each means
    options   adds masks, resets, dropout and zoneout to a step
    precision what a step asks of the arithmetic: casts to float64, and denormals
    gradient  reverse-mode differentiation, which selects wherever `hazards` finds that 0 may meet NaN
    guards    the same selects in the step itself, for PyTorch and JAX to differentiate
    appending makes small given values columns of x, for a step that is otherwise matrices
    loop      moves what does not depend on the state out of the time loop
    tape      which of the loop's values to keep for backward
    scan      the same for any step, tensors too; `hoisting` says what can leave the loop

A back end takes a `Loop`, and runs its graphs with `evaluate`, or lowers them: with `stages` to loops over
memory, or with `cuts` to pieces of columns, which `pieces` shares out among threads. Or it takes a `Scan`,
and lowers its graphs with `backends/nests`.
"""
