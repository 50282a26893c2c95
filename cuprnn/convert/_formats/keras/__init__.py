"""Keras's layers, wherever they are kept: in HDF5, a pickle, TensorFlow's files or a live model.

| file | job |
|---|---|
| `config.py` | a layer's or a model's JSON |
| `describe.py` | what one layer computes |
| `calls.py` | how a model calls its layers |
| `by_name.py`, `by_path.py` | the layers among weights that Keras 2 and Keras 3 laid out |
| `pickled.py` | the models among a pickle's values |
"""
