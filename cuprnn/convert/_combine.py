"""Joining layers that a model keeps apart: two directions into one layer, layers into one stack."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence

from cuprnn.convert._assemble import assemble, parts_of, weights_dtype
from cuprnn.convert._found import Found
from cuprnn.spec import Spec, is_built_in, variant
from cuprnn.stack import Stack
from cuprnn.weights import Weights

_PER_LAYER = ("input_size", "num_layers", "merge")
_FILLED_WITH_ZEROS = ("bias", "learned_state", "peephole")


def join_directions(name: str, forward: Found, backward: Found, merge: str = "concat") -> list[Found]:
    """One bidirectional layer, or `name/forward` and `name/backward` where no `Spec` covers both."""
    spec = forward.spec
    if not spec.reverse and spec.num_layers == 1 and backward.spec == variant(spec, reverse=True):
        return [_joint(name, variant(spec, bidirectional=True, merge=merge), [forward, backward])]
    note = f"one side of {name!r}: run both sides on the same input and merge them by {merge!r}"
    sides = {"forward": forward, "backward": backward}
    return [side.amended(name=f"{name}/{label}").adding(note) for label, side in sides.items()]


def join_stack(name: str, layers: Sequence[Found]) -> list[Found]:
    """One stack, or `name/0`, `name/1` and so on where no `Spec` covers them all."""
    if spec := _covering([layer.spec for layer in layers]):
        return [_joint(name, spec, layers)]
    return [layer.amended(name=f"{name}/{index}") for index, layer in enumerate(layers)]


def _joint(name: str, spec: Spec, members: Sequence[Found]) -> Found:
    return Found(
        name,
        spec,
        weights_dtype(*(each.dtype for each in members)),
        lambda: joined_weights(spec, [each.weights() for each in members]),
        assumed={field: why for each in members for field, why in each.assumed.items()},
        unsupported={field: why for each in members for field, why in each.unsupported.items()},
        notes=tuple(dict.fromkeys(note for each in members for note in each.notes)),
        wiring=members[0].wiring,
    )


def stacked_spec(specs: Sequence[Spec]) -> Spec:
    """The spec of these layers run one after another. `ValueError` says why there is none."""
    first = specs[0]
    for position, (below, above) in enumerate(itertools.pairwise(specs), start=1):
        for name, value in vars(above).items():
            expected = False if name == "skip_input" else getattr(first, name)
            if name not in (*_PER_LAYER, *_FILLED_WITH_ZEROS) and value != expected:
                raise ValueError(f"entry {position} has {name}={value!r} where {expected!r} is needed")
        if above.input_size != below.output_size:
            raise ValueError(
                f"entry {position} takes {above.input_size} inputs, "
                f"but the one before it gives {below.output_size}"
            )
    biases = {spec.bias for spec in specs} - {"none"}
    return dataclasses.replace(
        first,
        num_layers=sum(spec.num_layers for spec in specs),
        merge=[spec.layer_merge(layer) for spec in specs for layer in range(spec.num_layers)],
        bias="both" if len(biases) > 1 else next(iter(biases), "none"),
        learned_state=any(spec.learned_state for spec in specs),
        peephole=any(spec.peephole for spec in specs),
    )


def in_turn(layers: Sequence[Weights], *, apart: bool = False) -> Weights | Stack:
    """One `Weights` where a `Spec` covers them all, unless they are to stay `apart`. Otherwise a `Stack`."""
    if not apart and len(layers) == 1:
        return layers[0]
    if not apart and (spec := _covering([w.spec for w in layers])):
        return joined_weights(spec, layers)
    dtype = weights_dtype(*(w.dtype for w in layers))
    return Stack(w if w.dtype == dtype else w.to(dtype=dtype) for w in layers)


def _covering(specs: Sequence[Spec]) -> Spec | None:
    with contextlib.suppress(ValueError):
        return stacked_spec(specs) if all(is_built_in(spec) and not spec.ensemble for spec in specs) else None
    return None


def joined_weights(spec: Spec, layers: Sequence[Weights]) -> Weights:
    """A bias, peephole or learned state that only some of the layers have is zero in the others."""
    if len(layers) == 1:
        return layers[0]
    dtype = weights_dtype(*(w.dtype for w in layers))
    zeros = parts_of(Weights.zeros(spec, dtype=dtype))
    parts = [part for w in layers for part in parts_of(w)]
    return assemble(spec, [blank | part for blank, part in zip(zeros, parts, strict=True)], dtype)
