"""What `cuprnn run` does.

| file | job |
|---|---|
| `arrays.py` | reads x and the expected y, whatever their format, and writes y |
| `cells.py`, `table.py` | a CSV file's text as rows of cells; the numbers among those |
| `wav.py` | sound |
| `call.py` | calls the layers as their file says, on what the input holds |
| `suspects.py` | explains a mismatch |
"""
