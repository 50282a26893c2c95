"""PyTorch: a state dict. Its names, shapes and gate order are cuprnn's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.convert._assemble import as_torch, from_named
from cuprnn.convert._found import Stored
from cuprnn.convert._state_dict import groups_in, spec_of
from cuprnn.weights import Weights


def from_arrays(state_dict: Mapping[str, Array], /, **spec: Any) -> Weights:
    """The state dict of one layer or cell. A plain RNN counts as tanh unless `cell` is given."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"the torch layout is a mapping from names to arrays; got {type(state_dict).__name__}"
        )
    arrays = {name: Stored.of(_arrays.as_array(array, name)) for name, array in state_dict.items()}
    groups = groups_in(arrays)
    if len(groups) != 1:
        found = f"those of {[prefix[:-1] for prefix in groups]}" if groups else f"{list(arrays)[:5]}"
        raise ValueError(f"expected the arrays of one layer, such as weight_hh_l0; got {found}")
    (group,) = groups.values()
    if others := sorted(set(arrays) - group.members):
        raise ValueError(f"a recurrent layer has no place for {', '.join(others)}; leave those out")
    named = {name: array.read() for name, array in group.parameters(arrays).items()}
    return from_named(spec_of({name: array.shape for name, array in named.items()}, **spec), named)


def to_arrays(w: Weights) -> dict[str, np.ndarray]:
    """What `load_state_dict` of `torch.nn.LSTM`, `GRU` or `RNN` takes, once made tensors."""
    return {name: array.copy() for name, array in as_torch(w.to("cpu")).items()}
