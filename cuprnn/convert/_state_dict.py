"""Finding recurrent layers among arrays that carry PyTorch's names, or home-made ones like them."""

import bisect
import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cuprnn._layout import key
from cuprnn.convert import _reparametrised
from cuprnn.convert._assemble import STATES, Fields, cell_of, check_shapes, from_named, weights_dtype
from cuprnn.convert._clues import counting_order, module_of, with_numbered_neighbours
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._wiring import Other, Wiring
from cuprnn.spec import TRACES, Spec, cell_name

Shapes = Mapping[str, tuple[int, ...]]
_BIAS = {(True, True): "both", (True, False): "input", (False, True): "recurrent", (False, False): "none"}
_PARAMETER = re.compile(
    r"(?P<prefix>|.*[._/])"
    r"(?:(?P<role>weights?|w|bias|b)_?(?P<side>ih|hh|hr|ch)|(?P<gain>ln_(?:ih|hh|c|c_bias)))"
    r"(?:[._]?l?(?P<layer>\d{1,6}))?(?P<reverse>_(?:reverse|rev|backward|bwd|bw))?",
    re.IGNORECASE,
)
_TORCH_PARAMETER = re.compile(r"(.*[./])?(weight|bias|ln)_(ih|hh|hr|ch|c|c_bias)(_l\d+(_reverse)?)?")
_UNREAD = {
    re.compile(r"((?P<module>.*?)\.)?(_all_weight_values\.\d|_packed_weight_hh)"): (
        "it is quantised in a form that is not read; load the model from before quantisation"
    ),
    re.compile(r"((?P<module>.*)[./])?recurrent_kernel(:\d+)?\Z"): (
        "it has Keras's names; take its arrays from `tensors` and pass them to from_arrays('keras', ...)"
    ),
}
_PARALLEL = re.compile(r"\A((module|_orig_mod)\.)+")
_UNKNOWN_ORDER = (
    "it has neither PyTorch's names nor its two biases, so its gates may be in another order than PyTorch's. "
    "If they are, load it all the same and move them with cuprnn.convert.reorder_gates"
)
_BY_THE_MODULE = "Restore the module in PyTorch, and take its to_weights()"
_ABSENCE = (
    "No array has a name like PyTorch's weight_hh. If a cell's arrays are there under other names, take them "
    "from cuprnn.convert.tensors and pass them to from_arrays"
)


@dataclass
class Module:
    """What a file says of a module besides its arrays: fields of `Spec`, and how it was called.

    With a `refusal`, the arrays in it are no layer, whatever their names are.
    """

    fields: Fields = dataclasses.field(default_factory=dict)
    batch_first: bool = False
    refusal: str = ""

    @classmethod
    def of_cuprnn(cls, settings: Mapping[str, Any]) -> "Module":
        """From the `spec` and the options of a module of `cuprnn.torch`."""
        fields, rate = settings["spec"], settings.get("zoneout")
        if not isinstance(fields, dict) or TRACES in fields:
            return cls(refusal=f"it runs a cell of your own. {_BY_THE_MODULE}")
        if rate:
            return cls(refusal=f"it has zoneout={rate}, which weights cannot express. {_BY_THE_MODULE}")
        return cls(fields, settings.get("batch_first") is True)


@dataclass
class Group:
    """The arrays of one module. `names` gives the file's name for each piece of each parameter."""

    names: dict[str, dict[str, str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    home_made: bool = False
    clash: str | None = None

    @property
    def members(self) -> set[str]:
        return {name for pieces in self.names.values() for name in pieces.values()}

    def parameters(self, arrays: Mapping[str, Stored]) -> dict[str, Stored]:
        if self.clash:
            raise ValueError(self.clash)
        return {
            parameter: _reparametrised.joined(parameter, {piece: arrays[n] for piece, n in pieces.items()})
            for parameter, pieces in self.names.items()
        }


def layers_among(
    arrays: Mapping[str, Stored], modules: Mapping[str, Module] | None = None, wrappers: Collection[str] = ()
) -> Contents:
    """The layers among `arrays`.

    Args:
        arrays: By their dotted names, in the model's order.
        modules: By their dotted names, where the file describes them.
        wrappers: A checkpoint's outermost keys. One that holds every layer is left out of their names.
    """
    refused = {name: module.refusal for name, module in (modules or {}).items() if module.refusal}
    groups = {p: group for p, group in groups_in(arrays).items() if refused.keys().isdisjoint(owners_of(p))}
    ordered = sorted(arrays)
    names = _short_names([prefix[:-1] for prefix in groups], wrappers)
    kept, layers, skipped, taken = [], [], _unread(arrays), set[str]()
    skipped |= {name or "the state dict": why for name, why in refused.items()}
    for (prefix, group), name in zip(groups.items(), names, strict=True):
        module = (modules or {}).get(prefix[:-1], Module())
        try:
            layers.append(_layer(name, prefix, group, arrays, module, ordered))
        except (ValueError, TypeError) as error:
            skipped[name or "the state dict"] = str(error)
        else:
            taken |= group.members
            kept.append(prefix)
    others = {name: array.read for name, array in arrays.items() if name not in taken}
    layers = _with_neighbours(layers, [groups[prefix] for prefix in kept], arrays, taken)
    layers = with_numbered_neighbours(layers, [prefix[:-1] for prefix in kept], others)
    return Contents(layers, others, skipped, _ABSENCE)


def owners_of(prefix: str) -> list[str]:
    """The dotted names of all the modules around the arrays with this prefix, from the model's own."""
    return ["", *itertools.accumulate(prefix.split(".")[:-1], "{}.{}".format)]


def _with_neighbours(
    layers: list[Found], groups: list[Group], arrays: Mapping[str, Stored], taken: set[str]
) -> list[Found]:
    """A module that was made between two layers, and fits the first one's y, is taken to run between them."""
    names = list(arrays)
    if names == sorted(names, key=counting_order) or names == sorted(names):  # the model's order is lost
        return layers
    places = {name: place for place, name in enumerate(names)}
    starts = [min(map(places.__getitem__, group.members)) for group in groups]
    wired = layers[:1]
    for (below, above), (start, stop) in zip(
        itertools.pairwise(layers), itertools.pairwise(starts), strict=True
    ):
        width = below.spec.output_size
        fitting = (
            name for name in names[start:stop] if name not in taken and width in arrays[name].shape[:2]
        )
        wired.append(
            above.rewired(before=tuple(Other(name, "") for name in dict.fromkeys(map(module_of, fitting))))
        )
    return wired


def groups_in(arrays: Mapping[str, Stored]) -> dict[str, Group]:
    """The modules that have a recurrent parameter, by their prefix with its separator."""
    groups: dict[str, Group] = collections.defaultdict(Group)
    for name in arrays:
        whole, piece = _reparametrised.split(name)
        if not (match := _PARAMETER.fullmatch(whole)):
            continue
        prefix = match["prefix"]
        if piece == "raw" and f"{prefix}module.weight_ih_l0" in arrays:  # it lies in weight drop's wrapper
            prefix += "module."
        kind = match["gain"] or f"{'weight' if match['role'][0] in 'wW' else 'bias'}_{match['side']}"
        parameter = key(kind.lower(), int(match["layer"] or 0), bool(match["reverse"]))
        group = groups[prefix]
        if (first := group.names[parameter].setdefault(piece, name)) != name:
            group.clash = f"both {first} and {name} stand for {parameter}"
        group.home_made |= not _TORCH_PARAMETER.fullmatch(whole)
    groups = {prefix: g for prefix, g in groups.items() if any(n.startswith("weight") for n in g.names)}
    for prefix, group in groups.items():
        _adopt(group, prefix, arrays)
    return groups


def _adopt(group: Group, prefix: str, arrays: Mapping[str, Stored]) -> None:
    """Add what only its place and shape mark as the layer's: a lone bias, and a learned state."""
    if not any(name.startswith("bias") for name in group.names):
        for name in (f"{prefix}bias", f"{prefix}b"):
            if name in arrays and arrays[name].shape in _rows(group, arrays):
                group.names["bias_ih_l0"][""], group.home_made = name, True
    count = sum(name.startswith("weight_hh") for name in group.names)
    for state in STATES:
        stored = arrays.get(prefix + state)
        if stored is not None and len(stored.shape) == 3 and stored.shape[:2] == (count, 1):
            group.names[state][""] = prefix + state


def _rows(group: Group, arrays: Mapping[str, Stored]) -> list[tuple[int, ...]]:
    return [arrays[name].shape[:1] for name in group.names.get("weight_hh_l0", {}).values()]


def _layer(
    name: str, prefix: str, group: Group, arrays: Mapping[str, Stored], module: Module, ordered: list[str]
) -> Found:
    parameters = group.parameters(arrays)
    spec = spec_of({name: array.shape for name, array in parameters.items()}, **module.fields)
    dtype = weights_dtype(*(array.dtype for array in parameters.values()))
    notes = ["its names are home-made; the arrays are taken in PyTorch's gate order"] * group.home_made
    stranger = lookalike = None
    if name and prefix.endswith("."):  # an array that is none of its parameters is a sign of a custom cell
        members = group.members
        stranger = next((other for other in _starting_with(prefix, ordered) if other not in members), None)
    if group.home_made:  # its bias may be there under an unknown name
        rows = _rows(group, arrays)
        lookalike = next(
            (other for other in _starting_with(prefix, ordered) if arrays[other].shape in rows), None
        )
    guesses = _guesses(spec, stranger, lookalike)
    if group.home_made and spec.bias != "both":
        guesses.setdefault("cell", _UNKNOWN_ORDER)
    return Found(
        name or default_name(spec),
        spec,
        dtype,
        lambda: from_named(spec, {name: a.read() for name, a in parameters.items()}, dtype),
        assumed={field: why for field, why in guesses.items() if field not in module.fields},
        notes=tuple(notes),
        wiring=Wiring(axes="BTI" if module.batch_first else ""),
        aliases=() if name and name == prefix[:-1] else (prefix[:-1],),
    )


def _guesses(spec: Spec, stranger: str | None, lookalike: str | None) -> dict[str, str]:
    assumed = {}
    if stranger:
        assumed["cell"] = f"the module also holds {stranger}, so it may not be one of torch.nn's"
    if spec.num_gates == 1:
        assumed["cell"] = "a state dict does not tell rnn_tanh from rnn_relu"
    if spec.cell == "gru" and spec.bias in ("input", "recurrent"):
        assumed["reset_after"] = "it is PyTorch's way, but PyTorch's GRU has two biases and this has one"
    if lookalike and spec.bias == "none":
        assumed["bias"] = f"its names are home-made, and {lookalike} has the shape of a bias"
    if spec.merge != "concat":
        assumed["merge"] = "the shapes show only that the directions are not concatenated"
    if spec.layer_norm:
        assumed["layer_norm_eps"] = "a state dict does not record it"
    return assumed


def _starting_with(prefix: str, ordered: list[str]) -> Iterator[str]:
    """Found by bisection, since a file may have many layers among many arrays."""
    rest = (ordered[at] for at in range(bisect.bisect_left(ordered, prefix), len(ordered)))
    return itertools.takewhile(lambda name: name.startswith(prefix), rest)


def _short_names(names: list[str], wrappers: Collection[str]) -> list[str]:
    """Without what a checkpoint, `DataParallel` or `torch.compile` put before every one of them."""
    shared = next((f"{w}." for w in wrappers if all(name.startswith(f"{w}.") for name in names)), "")
    short = [_PARALLEL.sub("", name.removeprefix(shared)) for name in names]
    return short if len(set(short)) == len(set(names)) else names


def _unread(arrays: Mapping[str, Stored]) -> dict[str, str]:
    matches = ((pattern.match(name), why) for pattern, why in _UNREAD.items() for name in arrays)
    return {match["module"] or "the state dict": why for match, why in matches if match}


def default_name(spec: Spec) -> str:
    """What a layer is called where the file gives it no name."""
    return spec.cell.partition("_")[0] if isinstance(spec.cell, str) else cell_name(spec)


def spec_of(shapes: Shapes, **given: Any) -> Spec:
    """The spec with exactly these arrays. A plain RNN counts as tanh, and a merge that narrows as a sum."""
    rows, state_size = _matrix(shapes, "weight_hh_l0")
    proj_size, hidden_size = _matrix(shapes, "weight_hr_l0") if "weight_hr_l0" in shapes else (0, state_size)
    num_layers = sum(bool(re.fullmatch(r"weight_hh_l\d+", name)) for name in shapes)
    fields: Fields = {
        "cell": cell_of(rows, hidden_size),
        "input_size": hidden_size if given.get("skip_input") else _matrix(shapes, "weight_ih_l0")[1],
        "hidden_size": hidden_size,
        "num_layers": num_layers,
        "bidirectional": "weight_hh_l0_reverse" in shapes,
        "bias": _BIAS["bias_ih_l0" in shapes, "bias_hh_l0" in shapes],
        "proj_size": proj_size,
        "learned_state": "h0" in shapes,
        "peephole": "weight_ch_l0" in shapes,
        "layer_norm": "ln_hh_l0" in shapes,
    }
    if "merge" not in given and "num_layers" not in given:
        widths = [_matrix(shapes, key("weight_ih", layer, 0))[1] for layer in range(1, num_layers)]
        merges = ["sum" if width == state_size else "concat" for width in widths]
        fields["merge"] = [*merges, *(merges[-1:] or ["concat"])]
    spec = Spec(**fields | given)
    check_shapes(spec, shapes)
    return spec


def _matrix(shapes: Shapes, name: str) -> tuple[int, ...]:
    if name not in shapes:
        raise ValueError(f"{name} is missing")
    if len(shapes[name]) != 2:
        raise ValueError(f"{name} must be a matrix; got shape {shapes[name]}")
    return shapes[name]
