"""PyTorch's operators as terms, for TorchScript and `torch.export` alike, and the layers that they call."""

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn.convert._formats.graphs import terms
from cuprnn.convert._formats.graphs.terms import ENDLESS, Constant, Run, Term, literal, sliced, squeezed
from cuprnn.convert._formats.graphs.wiring import wired
from cuprnn.convert._formats.pickles.tree import dotted_name
from cuprnn.convert._formats.pickles.unpickle import Inert
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Budget, Damaged
from cuprnn.convert._state_dict import Module
from cuprnn.convert._wiring import Mask, Other
from cuprnn.weights import Weights

_NONSENSE = (SyntaxError, LookupError, TypeError, ValueError, AttributeError)
CANNOT_FOLLOW = (*_NONSENSE, RecursionError, MemoryError, Damaged)
"""What a graph raises that makes no sense or is past a limit. Its weights can still be read."""
_RECURRENT = re.compile(r"(?:quantized_)?(lstm|gru|rnn_tanh|rnn_relu)(_cell)?")
_UNCHANGED = (
    *("contiguous", "clone", "detach", "alias", "lift_fresh_copy"),
    *("to", "_to_copy", "type_as", "cpu", "as_tensor", "NumToTensor"),
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
)
_STEP_BY_STEP = (*terms.ACTIVATIONS, "layer_norm", "batch_norm", "gelu", "elu", "silu", "leaky_relu", "prelu")
_FILLED = {"zeros": 0, "new_zeros": 0, "zeros_like": 0, "ones": 1, "new_ones": 1, "ones_like": 1}
_WHOLE_SLICE: list[Any] = [0, None, None, 1]
_MAX_VALUES = 1_000_000
_VIEWS = (*terms.RESHAPES, "transpose", "slice", "gather")


class Call(NamedTuple):
    """A recurrent operator. `module` is the one in whose code it stands."""

    run: Run
    module: str
    weights: Sequence[Any]
    settings: Module
    has_biases: bool
    results: Sequence[Term]


class Operators:
    """A value is a term, a Python literal, or a list of values.

    Attributes:
        calls: The recurrent operators so far.
        names: The file's name for each stored array.
    """

    def __init__(self, arrays: Mapping[str, Stored]) -> None:
        self.calls: list[Call] = []
        self.names: dict[Any, str] = {}
        self.budget, self._arrays = Budget(_MAX_VALUES), arrays

    def stored(self, name: str) -> Term:
        term = Term("constant", detail=Constant(self._arrays[name].read), label=Other(name, "the array"))
        self.names[term] = name
        return term

    def names_of(self, call: Call) -> tuple[str, ...]:
        """Those of its weights, if the file stores each of them."""
        weights = call.weights if isinstance(call.weights, list) else []
        names = tuple(self.names.get(each, "") if isinstance(each, Term | Inert) else "" for each in weights)
        return names if all(names) else ()

    def terms_in(self, value: object) -> Iterator[Term]:
        pending = [value]
        while pending:
            self.budget.spend()
            if isinstance(item := pending.pop(), Term):
                yield item
            elif isinstance(item, list):
                pending += reversed(item)

    def apply(
        self, op: str, args: list[Any], label: Other, module: str = "", is_followed: bool = True
    ) -> object:
        """The operator's result. A layer that is not followed may run many times, or not at all."""
        if match := _RECURRENT.fullmatch(op):
            return self._call(match[1], bool(match[2]), args, label, module, is_followed)
        if op.removesuffix("_") in _UNCHANGED:
            return args[0]
        given, result = list(self.terms_in(args)), None
        with contextlib.suppress(TypeError, ValueError, IndexError):
            result = _translated(op, args)
        result = result or Term("other", *given)
        if isinstance(result, Term) and result not in given:
            result.label = label
        if op.endswith("_") and not op.endswith("__") and given:  # in place, so all views of it change too
            whole = given[0].behind(*_VIEWS)
            old = Term(whole.op, *whole.args, detail=whole.detail, label=whole.label)
            whole.become("other", old, *given[1:])
            whole.label = label
        return result

    def _call(
        self, cell: str, is_step: bool, args: list[Any], label: Other, module: str, is_followed: bool
    ) -> object:
        run, given, batch_sizes = Run(label.name), list(self.terms_in(args)), None
        if is_step:
            weights = [weight for weight in args[2:] if weight is not None]
            has_biases, settings = len(weights) == 4, Module({"cell": cell})
        else:
            if not isinstance(args[3], bool):  # a packed sequence
                batch_sizes, args = args[1], [args[0], *args[2:9], False]
            x, state, weights, has_biases, layers, _, _, bidirectional, batch_first, *_ = args
            fields = {"cell": cell, "num_layers": int(layers), "bidirectional": bidirectional is True}
            settings = Module(fields, batch_first is True)
            if is_followed and isinstance(x, Term):
                run.x, run.axis, run.directions = x, int(settings.batch_first), 1 + (bidirectional is True)
                run.layouts = {0: "B T DH" if run.axis else "T B DH", 1: "LD B H", 2: "LD B C"}
                run.starts = list(self.terms_in(state))
                run.mask = batch_sizes and (batch_sizes, Mask("", is_lengths=True))
        count = 1 + (cell == "lstm") + (not is_step)
        results = [Term("output", *given, detail=(run, index), label=label) for index in range(count)]
        self.calls.append(Call(run, module, weights, settings, has_biases is True, results))
        return results if count > 1 else results[0]


def with_wiring(contents: Contents, calls: Sequence[tuple[str, Call]], outputs: Sequence[Term]) -> Contents:
    """`calls` have the dotted names of their layers. Only a layer that is called once has a place."""
    order = {layer.name: index for index, layer in enumerate(contents.layers)}
    unfollowed, results = {dotted_name(layer): layer for layer in contents.layers}, list[Term]()
    if not len(order) == len(unfollowed) == len(contents.layers):
        return contents
    counts = collections.Counter(name for name, _ in calls)
    for name, call in calls:
        if counts[name] == 1 and call.run.x and outputs and (layer := unfollowed.pop(name, None)):
            call.run.name, call.run.layers = layer.name, [_with_constant_state(call.run, layer)]
            results += call.results
    layers = wired(results, outputs, list(unfollowed.values()), keeps_specs=True)
    # The list stays in the order of the file's arrays, which is that of a state dict.
    places = [order[layer.name] for layer in layers]
    listed = list(layers)
    for place, layer in zip(places, layers, strict=True):
        wiring, own = layer.wiring, contents.layers[place].wiring
        sources = wiring.sources and tuple(sorted(places[at] for at in wiring.sources))
        # Behind other operators, x is given as the module itself takes it.
        listed[place] = layer.rewired(
            sources=sources, axes=own.axes if wiring.before else wiring.axes or own.axes
        )
    return contents._replace(layers=listed)


def _with_constant_state(run: Run, layer: Found) -> Found:
    """An initial state that the file holds, and repeats for the batch, is a learned state."""
    sources = [start.behind("repeat") for start in run.starts]
    if not all(source.constant for source in sources):
        run.starts = [
            start for start, source in zip(run.starts, sources, strict=True) if source.number() != 0
        ]
        return layer
    values = [source.value() for source in sources]
    if not any(value.any() for value in values):
        run.starts = []
        return layer
    spec = layer.spec
    sizes = {"h0": spec.proj_size or spec.hidden_size, "c0": spec.hidden_size}
    try:
        shapes = [(spec.num_layers * spec.directions, 1, size) for size in sizes.values()]
        states = [np.broadcast_to(value, shape) for value, shape in zip(values, shapes, strict=False)]
    except ValueError:
        return layer
    run.starts, learned = [], layer.respecified(learned_state=True)

    def read() -> Weights:
        w = learned.weights()
        for name, state in zip(sizes, states, strict=False):
            w[name] = state
        return w

    return learned.amended(read=read)


def _term(value: Any) -> Term:
    if isinstance(value, list):
        return Term(
            "concat", *(item if isinstance(item, Term) else literal(int(item)) for item in value), detail=0
        )
    return value if isinstance(value, Term) else literal(value + 0)


def _swapped(x: Term, first: int, second: int) -> Term:
    return Term("transpose", x, detail={first: second, second: first})


def _translated(op: str, args: list[Any]) -> object:
    match op, args:
        case _ if op in _FILLED:
            return Term("repeat", literal(_FILLED[op]))
        case "add" | "sub" | "mul" | "div" | "floordiv", [a, b]:
            return Term(op.removeprefix("floor"), _term(a), _term(b))
        case "cat", [list() as parts, *axis] if all(isinstance(each, Term) for each in parts):
            return Term("concat", *parts, detail=int(axis[0]) if axis else 0)
        case _, [Term() as x, *rest]:
            return _of_tensor(op, x, rest)
    return None


def _of_tensor(op: str, x: Term, args: list[Any]) -> object:
    match op, args:
        case _ if op in _STEP_BY_STEP:
            return Term("each", x, *(arg for arg in args if isinstance(arg, Term)))
        case "linear", [Term() as weight, *_]:
            return Term("matmul", x, weight)
        case "embedding", [Term() as indices, *_]:
            return Term("gather", x, indices, detail=0)
        case "size", []:
            return Term("shape", x)
        case "size" | "sym_size", [int() as axis]:
            return Term("gather", Term("shape", x), literal(axis), detail=0)
        case "dim" | "dtype" | "device" | "len", _:
            return Term("other", Term("shape", x))
        case "expand" | "expand_as" | "repeat", _:
            return Term("repeat", x)
        case "view" | "reshape" | "_unsafe_view", [shape]:
            return Term("reshape", x, _term(shape))
        case "permute", [list() as order]:
            return Term("transpose", x, detail=[int(axis) for axis in order])
        case "transpose" | "swapaxes", [int() as first, int() as second]:
            return _swapped(x, first, second)
        case "squeeze", [] | [int()]:
            return squeezed(x, args)
        case "unsqueeze", [int()]:
            return Term("unsqueeze", x, detail=tuple(args))
        case "flip", [[int() as axis]]:
            return Term("flip", x, detail=axis)
        case "select", [int() as axis, int() as index]:
            return squeezed(sliced(x, axis, index, index + 1 or ENDLESS), [axis])
        case "slice", _:
            axis, start, stop, step = args + _WHOLE_SLICE[len(args) :]
            return sliced(x, int(axis), int(start or 0), ENDLESS if stop is None else int(stop), int(step))
        case "_pack_padded_sequence", [Term() as lengths, bool() as batch_first]:
            return [_swapped(x, 0, 1) if batch_first else x, lengths]
        case "_pad_packed_sequence", [Term() as lengths, bool() as batch_first, 0, *_]:
            return [_swapped(x, 0, 1) if batch_first else x, lengths]
    return None
