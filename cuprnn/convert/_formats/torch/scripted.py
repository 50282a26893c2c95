"""The layers of a TorchScript archive: its modules, and those that freezing has dissolved into constants."""

import itertools
import re

from cuprnn._layout import key
from cuprnn.convert._formats.graphs.terms import Term
from cuprnn.convert._formats.pickles.storages import Container
from cuprnn.convert._formats.pickles.tree import Tree, pickled_module, unused
from cuprnn.convert._formats.pickles.unpickle import Inert
from cuprnn.convert._formats.torch import quantised
from cuprnn.convert._formats.torch.operators import CANNOT_FOLLOW, Call, with_wiring
from cuprnn.convert._formats.torch.trace import Code, Trace
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._state_dict import Module, groups_in, owners_of

_LOST = {"the frozen model": "its code is damaged or cannot be followed; use the model from before freezing"}


def contents(tree: Tree, model: Inert, code: Code, constants: Container) -> Contents:
    prefixes = groups_in(quantised.unpacked(tree.arrays, {}))
    owners = dict.fromkeys(owner for prefix in prefixes for owner in owners_of(prefix))
    modules = {name: _settings(code, tree.objects[name]) for name in owners if name in tree.objects}
    tree.walk(constants.value, constants, "CONSTANTS")
    trace, skipped = Trace(tree, code), {}
    try:
        outputs = _outputs(trace, model, is_frozen=not owners)
    except CANNOT_FOLLOW:
        outputs, skipped = [], _LOST if constants.value and not owners else {}
    calls, frozen = [], dict[tuple[str, ...], str]()
    for call in trace.operators.calls:
        names = trace.operators.names_of(call)
        name = names[0].rpartition(".")[0] if names and names[0] in tree.arrays else call.module
        if names and all(each.startswith("CONSTANTS.") for each in names):
            variable = trace.variables.get(id(call.weights), "")
            attribute = re.fullmatch(r"self_(\w+?)__flat_weights\d*", variable)
            wanted = attribute[1] if attribute else call.settings.fields["cell"].partition("_")[0]
            name = frozen.setdefault(names, unused(wanted, modules))
            _thaw(tree.arrays, names, name, call)
        is_batch_first = call.settings.batch_first or modules.get(name, call.settings).batch_first
        modules[name] = Module(call.settings.fields, is_batch_first)  # a packed call does not say
        calls.append((name, call))
    for name in itertools.chain(*frozen):
        tree.arrays.pop(name, None)
    found = with_wiring(quantised.contents(tree, modules), calls, outputs)
    return found._replace(skipped={**found.skipped, **skipped})


def _outputs(trace: Trace, model: Inert, is_frozen: bool) -> list[Term]:
    """A frozen layer is found only by its call, in whichever method. Overloads of `forward` are numbered."""
    methods = trace.methods(model)
    main = [] if is_frozen else [method for method in methods if method in ("forward", "forward__0")]
    return [term for method in main or methods for term in trace.follow(model, method)]


def _settings(code: Code, module: Inert) -> Module:
    """A quantised module keeps its settings as attributes."""
    settings = pickled_module(module)
    return settings if settings.fields else code.module(module.name)


def _thaw(arrays: dict[str, Stored], constants: tuple[str, ...], name: str, call: Call) -> None:
    """`torch.jit.freeze` makes a layer's parameters nameless constants. Name them again."""
    if constants[0] not in arrays:
        for (entry, constant), part in itertools.product(enumerate(constants), quantised.PARTS):
            if array := arrays.pop(f"{constant}.{part}", None):
                arrays[f"{name}._all_weight_values.{entry}.param.{part}"] = array
        return
    directions = 1 + call.settings.fields.get("bidirectional", 0)
    width = len(constants) // (call.settings.fields.get("num_layers", 1) * directions)
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * call.has_biases, "weight_hr"]
    for index, constant in enumerate(constants):
        arrays[f"{name}.{key(kinds[index % width], *divmod(index // width, directions))}"] = arrays[constant]
