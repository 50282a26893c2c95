"""How Flux's `Chain`s call their layers. To the layers around it, any other container is one layer."""

from collections.abc import Mapping

from cuprnn.convert._formats.flux.tree import Julia, Struct
from cuprnn.convert._found import Found
from cuprnn.convert._guards import check_depth
from cuprnn.convert._network import Network, Value, unknown
from cuprnn.convert._wiring import Other

_WRAPPERS = ("", "Recur", "Recurrence", "RNN", "LSTM", "GRU", "GRUv3")  # a `Flux.state` has no types
_DO_NOTHING = ("Dropout", "AlphaDropout", "#identity")
_DROPOUT_FIELDS = {"p", "dims", "active", "rng"}


def wired(layers: Mapping[Struct, Found], paths: Mapping[Struct, str], omits_functions: bool) -> list[Found]:
    """The layers of these cells with their wiring. `paths` has every struct, the outer ones first.

    JLD2 `omits_functions`: a field without data is simply absent, which only a gap in the numbers shows.
    """
    network, followed = Network(layers), set[Struct]()

    def call(layer: Julia, path: str, x: Value, depth: int) -> Value:
        check_depth(depth)
        layer = layer if isinstance(layer, Struct) else Struct()
        if _is_chain(layer) and layer not in followed:
            followed.add(layer)
            members = layer.fields["layers"].fields
            for key, member in members.items():
                if omits_functions and not key.isdecimal():
                    x = unknown() if x.other is None else x
                elif key.isdecimal() and int(key) > 1 and str(int(key) - 1) not in members:
                    x = network.other(Other(f"{path}.layers.{int(key) - 1}", "function"), [x])
                x = call(member, f"{path}.layers.{key}".lstrip("."), x, depth + 1)
            return x
        cell = layer.fields.get("cell", layer) if layer.name in _WRAPPERS else layer
        if isinstance(cell, Struct) and cell in layers:
            return network.recurrent(cell, x, axes="ITB" if layer.name in _WRAPPERS[2:] else "")
        is_dropout = not layer.kind and "active" in layer.fields and layer.fields.keys() <= _DROPOUT_FIELDS
        if is_dropout or layer.name in _DO_NOTHING:
            return x
        return network.other(Other(path, layer.name.lstrip("#")), [x])

    for struct, path in paths.items():
        if _is_chain(struct) and struct not in followed:
            call(struct, path, unknown(), 0)
    return network.wired()


def _is_chain(struct: Struct) -> bool:
    is_typed_so = not struct.kind or (struct.is_from_flux and struct.name == "Chain")
    return is_typed_so and list(struct.fields) == ["layers"] and isinstance(struct.fields["layers"], Struct)
