"""Pickles as data, for the files of PyTorch, NumPy, joblib and Keras.

| file | job |
|---|---|
| `unpickle.py` | the opcodes, as plain values and `Inert` objects |
| `storages.py` | where PyTorch keeps a tensor's bytes |
| `records.py` | the objects that stand for an array |
| `tree.py` | all the arrays and objects, by their dotted names |
"""
