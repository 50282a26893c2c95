"""What the formats that hold a graph of operators share.

| file | job |
|---|---|
| `terms.py` | a graph's values as terms, and the operators that run a layer |
| `step.py` | one step of a cell among plain operators |
| `cells.py`, `unrolled.py` | layers made of such steps: in a loop, and one after another |
| `views.py` | which values only rearrange another |
| `wiring.py` | what the operators around the layers make of them |
"""
