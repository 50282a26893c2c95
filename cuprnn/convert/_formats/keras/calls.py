"""How a Keras model calls its layers, from its configuration: what feeds each, with which mask and state."""

import collections
import graphlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cuprnn.convert._clues import with_merge_checked
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import version_numbers
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Budget, check_depth
from cuprnn.convert._network import Network, Value, in_sequence, unknown
from cuprnn.convert._wiring import Mask, Other, State

_DOES_NOTHING = re.compile(
    r"InputLayer|(Gaussian|Alpha)?Dropout|SpatialDropout\dD|GaussianNoise|Identity|ActivityRegularization",
    re.IGNORECASE,
)
_DROPS_MASK = re.compile(
    r"(?!custom>).*(Conv|Pool|Flatten|Reshape|Permute|Repeat|Cropping|Padding|Sampling|Lambda)"
)
_MAKES_MASK = ("Any", "NotEqual")  # Keras 3 may spell out Masking and mask_zero so, last operator first
_WEIGHTLESS = re.compile(
    r"(activation|(leaky_)?re_lu|elu|softmax|lambda|masking|repeat_vector|reshape|permute|flatten|add|multiply"
    r"|subtract|average|maximum|minimum|dot|attention|rescaling|unit_normalization|time_distributed"
    r"|concatenate|\w+_(pooling|sampling|padding)\dd|cropping\dd|\w+_op_lambda|tf\..+|tf_op_layer_.+)(_\d+)?"
)
_KEEPS_WIDTH = re.compile(r"activation|re_lu|pooling|repeat_vector")
_PIECE = re.compile(r"(?P<name>.*?)(/(?P<side>forward|backward))?(/\d+)?", re.DOTALL)
_LOSES_MASKS = (3, 16)  # from this version on, recurrent and TimeDistributed layers hand no mask on
_MOST_CALLS = 200_000


class _Tensor(NamedTuple):
    """An output of the `node`-th call of a layer."""

    layer: str
    node: int
    output: int


class _Call(NamedTuple):
    """`state` is empty where it is a constant."""

    inputs: Sequence[Value]
    state: Sequence[Value] | None = None
    mask: Value | None = None
    is_training: bool = False


def wired(contents: Contents, model: Config, version: str | None) -> Contents:
    """The contents with the wiring that the configuration records."""
    if not (model.is_model or model.is_recurrent):
        return contents._replace(layers=_behind_masking(contents.layers))
    tracer = _Tracer(contents.layers, model, version_numbers(version or "") >= _LOSES_MASKS)
    inputs = [] if "input_layers" in model.settings else [tracer.input("")]
    tracer.network.use(tracer.call(model, (), _Call(inputs)))
    return contents._replace(layers=tracer.network.wired())


def in_file_order(
    members: Sequence[Found | Other], arrays: Mapping[str, Stored], skipped: Mapping[str, str]
) -> Contents:
    """For a model's layers in Keras's order. The names of an `Other`'s arrays start with its own."""
    firsts: dict[str, Stored] = {}
    for name, array in arrays.items():
        for owner in itertools.accumulate(name.split("/")[:-1], "{}/{}".format):
            firsts.setdefault(owner, array)
    model = list(members)
    follower: Found | Stored | None = None
    for at, member in reversed(list(enumerate(members))):
        if isinstance(member, Found):
            model[at], follower = with_merge_checked(member, follower) if follower else member, member
        elif member.name in firsts or not _KEEPS_WIDTH.search(member.name):
            follower = firsts.get(member.name)
    tensors = {name: array.read for name, array in arrays.items()}
    return Contents(in_sequence(model, is_recorded=False), tensors, skipped)


def weightless(name: str) -> list[Other]:
    """Without a configuration, a layer that has no weights counts if it is named after a class that acts."""
    return [Other(name, "")] if _WEIGHTLESS.fullmatch(name) else []


def acts(group: str) -> bool:
    """Whether a layer may change its input, where the file names it after its class and numbers it."""
    return not _DOES_NOTHING.fullmatch(re.sub(r"_(\d+$)?", "", group))


def _behind_masking(layers: Sequence[Found]) -> Sequence[Found]:
    """Weights alone show that there was a Masking layer in front, but not its value."""
    names = [other.name for first in layers[:1] for other in first.wiring.before[-1:]]
    if not names or not re.fullmatch(r"masking(_\d+)?", names[0]):
        return layers
    return [layer.rewired(mask=Mask(f"Masking {names[0]!r}", skipped="repeated")) for layer in layers]


class _Tracer:
    def __init__(self, layers: Sequence[Found], model: Config, loses_masks: bool) -> None:
        self._loses_masks = loses_masks
        self.network, self._budget = Network(dict(enumerate(layers))), Budget(_MOST_CALLS)
        self._inputs: set[Value] = set()
        self._masked: dict[str, Value] = {}  # by a mask's origin, the value that it was made from
        self._values: dict[Value, float] = {}  # the output of each Masking, and its mask_value
        self._pieces: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
        names = {name for name, _ in model.listed()}
        for index, info in enumerate(layers):
            piece = None if info.name in names else _PIECE.fullmatch(info.name)
            name, side = (piece["name"], piece["side"]) if piece else (info.name, "")
            self._pieces[name].setdefault(side, []).append(index)

    def input(self, name: str) -> Value:
        self._inputs.add(value := Value(f"the input {name!r}" if name else "the input"))
        return value

    def call(self, layer: Config, path: tuple[str, ...], call: _Call) -> list[Value]:
        """The outputs. `path` holds the names from the outermost model down to this layer."""
        check_depth(len(path))
        self._budget.spend()
        name = "/".join(path) or layer.name
        if layer.is_recurrent and name in self._pieces:
            y = self._recurrent(layer, name, call)
            state = Value(y.origin, y.sources, Other(name, "a final state of"), [y])
            return [y, state] if layer.sides()[0].settings.get("return_state") else [y]
        if layer.is_model:
            return (self._functional if "input_layers" in layer.settings else self._sequential)(
                layer, path, call
            )
        keeps_mask = self._hands_mask_on(layer) or not any(x.mask for x in call.inputs)
        if len(call.inputs) == 1 and not call.is_training and keeps_mask and _does_nothing(layer):
            return list(call.inputs)
        inner = None if layer.is_recurrent else layer.child("layer")
        if inner and next(inner.recurrent_layers(), None):
            entry = self.network.other(Other(name, layer.kind), call.inputs)
            call = _Call(self.call(inner, (*path, inner.name), _Call([entry])))
        kind = layer.kind.rpartition(">")[2] + (f"({inner.kind})" if inner else "")
        output = self.network.other(Other(name, kind), [*call.inputs, *(call.state or ())])
        self._pass_mask(layer, output)
        return [output]

    def _pass_mask(self, layer: Config, output: Value) -> None:
        if layer.kind == "Masking" or layer.settings.get("mask_zero"):
            output.mask = Mask(output.origin + ("" if layer.kind == "Masking" else " with mask_zero"))
            self._masked[output.mask.origin] = next(iter(output.inputs), output)
            if layer.kind == "Masking" and isinstance(
                value := layer.settings.get("mask_value", 0), int | float
            ):
                self._values[output] = float(value)
        elif self._hands_mask_on(layer):
            output.mask = next((x.mask for x in output.inputs if x.mask), None)

    def _hands_mask_on(self, layer: Config) -> bool:
        is_lost = self._loses_masks and (layer.is_recurrent or layer.kind == "TimeDistributed")
        return not (is_lost or _DROPS_MASK.match(layer.kind))

    def _sequential(self, model: Config, path: tuple[str, ...], call: _Call) -> list[Value]:
        values = list(call.inputs)
        for layer in model.children():
            values = self.call(layer, (*path, layer.name), _Call(values, is_training=call.is_training))
        return values

    def _functional(self, model: Config, path: tuple[str, ...], call: _Call) -> list[Value]:
        entries = {_name_of(entry): entry for entry in model.settings["layers"]}
        nodes = {
            (name, at): _arguments(node)
            for name, entry in entries.items()
            for at, node in enumerate(entry.get("inbound_nodes") or ())
        }
        outputs: dict[tuple[str, int], list[Value]] = {}
        for at, (name, _, _) in enumerate(_tensors(model.settings["input_layers"])):
            outputs[name, 0] = [*call.inputs[at : at + 1]] or [self.input(name)]

        def node_of(tensor: _Tensor) -> tuple[str, int]:
            entry = entries.get(tensor.layer, {})
            is_model = "input_layers" in (entry.get("config") or ())  # its first node is its own definition
            return tensor.layer, max(
                0, min(tensor.node - is_model, len(entry.get("inbound_nodes") or ()) - 1)
            )

        def values(tensors: object) -> list[Value]:
            made = ((outputs.get(node_of(t)) or [unknown()], t.output) for t in _tensors(tensors))
            return [each[min(index, len(each) - 1)] for each, index in made]

        needs = {key: list(map(node_of, _tensors(arguments))) for key, arguments in nodes.items()}
        for key in graphlib.TopologicalSorter(needs).static_order():
            if key not in nodes or key in outputs:
                continue
            layer, arguments = Config.parse(entries[key[0]]), dict(nodes[key])
            mask, training = values(arguments.pop("mask", None)), arguments.pop("training", None)
            state = arguments.pop("initial_state", None)
            inputs, states = values(arguments), None if state is None else values(state)
            if layer.is_recurrent and len(inputs) > 1:  # the state may be passed by position
                inputs, states = inputs[:1], inputs[1:]
            inner = _Call(inputs, states, next(iter(mask), None), call.is_training or training is True)
            outputs[key] = self.call(layer, (*path, key[0]), inner)
        return values(model.settings.get("output_layers"))

    def _recurrent(self, layer: Config, name: str, call: _Call) -> Value:
        x = next(iter(call.inputs), None) or unknown()
        handed_on, state = self._mask(x, call.mask), self._state(call.state)
        settings = layer.sides()[0].settings
        is_zero = settings.get("zero_output_for_mask", False)
        mask = handed_on and handed_on._replace(skipped="zeros" if is_zero else "repeated")
        if mask and x in self._values and handed_on == x.mask:
            self.network.leave_out(x)
            mask, x = mask._replace(value=self._values[x]), next(iter(x.inputs), None) or unknown()
        sides = []
        for indices in self._pieces[name].values():
            y, own = x, mask
            for index in indices:
                inner = {} if index == indices[-1] else {"last_only": False, "flips_y": False}
                y = self.network.recurrent(index, y, mask=own, state=state, **inner)
                own = own and own._replace(value=None)
            sides.append(y)
        if len(sides) > 1 or layer.settings.get("merge_mode", "") is None:
            y = self.network.other(Other(name, "the two outputs of"), sides)
        if handed_on and settings.get("go_backwards"):
            handed_on = Mask(f"{handed_on.origin}, which is not flipped with the y of {name!r}")
        y.mask = handed_on if self._hands_mask_on(layer) and settings.get("return_sequences", True) else None
        return y

    def _mask(self, x: Value, given: Value | None) -> Mask | None:
        """The mask that travels with x, unless the call passes another."""
        if given is None:
            return x.mask
        root = given
        for kind in _MAKES_MASK:
            if root.other and root.other.kind == kind and len(root.inputs) == 1:
                self.network.leave_out(root)
                root = root.inputs[0]
        is_spelled_out = x.mask and root is not given and self._masked.get(x.mask.origin) is root
        return x.mask if is_spelled_out else Mask(given.origin)

    def _state(self, values: Sequence[Value] | None) -> State | None:
        if values is None:
            return None
        origins = dict.fromkeys(value.origin for value in values)
        return State(" and ".join(origins) or "a constant", bool(values) and self._inputs.issuperset(values))


def _does_nothing(layer: Config) -> bool:
    if layer.kind == "TimeDistributed" and (inner := layer.child("layer")):
        layer = inner
    is_linear = layer.kind == "Activation" and layer.settings.get("activation") in (None, "linear")
    return is_linear or bool(_DOES_NOTHING.fullmatch(layer.kind))


def _name_of(entry: Mapping[str, object]) -> str:
    return str(entry.get("name") or Config.parse(entry).name)


def _arguments(node: Any) -> dict[str, object]:
    """Keras 3 has `args` and `kwargs`. Keras 2 lists tensors, each followed by the keyword arguments."""
    if isinstance(node, Mapping):
        return {"": node.get("args"), **(node.get("kwargs") or {})}
    listed = [node] if node and isinstance(node[0], str) else node
    keywords = (item[3] for item in listed if isinstance(item, list | tuple) and len(item) == 4)
    return {"": listed, **next((each for each in keywords if isinstance(each, Mapping)), {})}


def _tensors(value: object, depth: int = 0) -> Iterator[_Tensor]:
    check_depth(depth)
    if isinstance(value, list | tuple) and value and value[0] == "_CONSTANT_VALUE":
        return
    if isinstance(value, list | tuple) and list(map(type, value[:3])) == [str, int, int]:
        yield _Tensor(*value[:3])
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner, depth + 1)
