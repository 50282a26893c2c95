"""ROOT TMVA: the `.weights.xml` file of `MethodDL`."""

import functools
import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from cuprnn.convert._found import Contents, Found
from cuprnn.convert._guards import Budget, Damaged, check_depth
from cuprnn.convert._layouts import tmva as layout
from cuprnn.convert._network import in_sequence
from cuprnn.convert._source import Source
from cuprnn.convert._wiring import Other, Wiring
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_CELLS = {"LSTMLayer": "lstm", "GRULayer": "gru", "RNNLayer": "rnn_tanh"}
_DTYPE = np.dtype("float32")  # MethodDL computes in single precision


class _Builder(ElementTree.TreeBuilder):
    """Builds the tree within the limits on nesting and size."""

    def __init__(self) -> None:
        super().__init__()
        self._depth, self._budget = 0, Budget()

    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> None:
        raise Damaged("it has a DOCTYPE, which TMVA never writes; entities are not expanded")

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self._depth += 1
        check_depth(self._depth)
        self._budget.spend()
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> Element:
        self._depth -= 1
        return super().end(tag)


def read(source: Source) -> Contents:
    try:
        root = ElementTree.XML(source.read_all(), ElementTree.XMLParser(target=_Builder()))
    except ElementTree.ParseError as error:
        raise Damaged(f"truncated or damaged XML ({error})") from error
    if root.tag != "MethodSetup":
        raise Damaged(f"unknown format: XML whose root is <{root.tag}>, where TMVA has <MethodSetup>")
    model: list[Found | Other] = [
        Other("", f"transformation {each.get('Name', '')}".strip())
        for each in root.iterfind("Transformations/*")
    ]
    tensors = {}
    for position, element in enumerate(root.iterfind(".//Weights[@NetDepth]/*")):
        name = f"{element.tag}_{position}"
        if element.tag in _CELLS:
            model.append(_recurrent(name, element))
            continue
        model.append(Other(name, element.tag))
        for matrix in element.iterfind("*[@Rows]"):
            tensors[f"{name}.{matrix.tag}"] = functools.partial(_values, name, matrix)
    return Contents(in_sequence(model), tensors)


def _recurrent(name: str, element: Element) -> Found:
    cell, size = _CELLS[element.tag], _integer(name, element, "StateSize")
    reset_after = cell != "gru" or element.get("ResetGateAfter", "0") != "0"
    spec = Spec(cell, _integer(name, element, "InputSize"), size, bias="input", reset_after=reset_after)
    if len(element) != len(layout.TAGS[cell]):
        raise Damaged(f"{name} has {len(element)} matrices where {len(layout.TAGS[cell])} are needed")
    matrices = dict(zip(layout.TAGS[cell], element, strict=True))  # by position, as TMVA wrote them
    columns = {"weight_ih": spec.input_size, "weight_hh": size, "bias_ih": 1}
    for kind, tags in layout.tags_by_kind(cell).items():
        for matrix in map(matrices.__getitem__, tags):
            if (shape := _shape(name, matrix)) != (size, columns[kind]):
                raise Damaged(f"{name}.{matrix.tag} has shape {shape} where {size, columns[kind]} is needed")

    def read_weights() -> Weights:
        arrays = {tag: _values(name, matrix) for tag, matrix in matrices.items()}
        return layout.from_arrays(arrays, reset_after=reset_after)

    notes = ("the state is carried from one call to the next",) * (element.get("RememberState", "0") != "0")
    wiring = Wiring(axes="BTI", last_only=element.get("ReturnSequence", "0") == "0")
    return Found(name, spec, _DTYPE, read_weights, notes=notes, wiring=wiring)


def _integer(layer: str, element: Element, attribute: str) -> int:
    text = element.get(attribute, "").strip()
    if not text.isdecimal():
        raise Damaged(f"<{element.tag}> in {layer} needs a size as {attribute}; it has {text!r}")
    return int(text)


def _shape(layer: str, matrix: Element) -> tuple[int, ...]:
    axes = ("Depth", "Rows", "Columns") if "Depth" in matrix.attrib else ("Rows", "Columns")
    return tuple(_integer(layer, matrix, axis) for axis in axes)


def _values(layer: str, matrix: Element) -> np.ndarray:
    shape, words = _shape(layer, matrix), (matrix.text or "").split()
    if len(words) != math.prod(shape):
        raise Damaged(f"{layer}.{matrix.tag} has shape {shape}, but {len(words):,} values")
    with np.errstate(over="raise"):
        return np.array(words, _DTYPE).reshape(shape)
