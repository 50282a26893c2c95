"""Cells that an exporter wrote out as a loop of plain nodes. They are not read, but must not go unnoticed."""

from typing import Any

_PRODUCTS = {"MatMul", "Gemm", "FusedMatMul", "FusedGemm"}
_ACTIVATIONS = {"Sigmoid", "HardSigmoid", "Tanh", "Relu", "Softsign"}
_BEFORE_THE_PRODUCT = {"Identity", "Cast", "Concat", "Reshape", "Squeeze", "Unsqueeze", "Mul"}


def looks_like_a_cell(node: Any) -> bool:
    """Whether this is a loop that has an activation, and multiplies a value that it carries by a matrix."""
    bodies = [a.g for a in node.attribute if a.name == "body" and node.op_type in ("Loop", "Scan")]
    return any(map(_is_step, bodies))


def _is_step(body: Any) -> bool:
    carried = {value.name for value in body.input}
    for node in body.node:
        if node.op_type in _BEFORE_THE_PRODUCT and carried.intersection(node.input):
            carried.update(node.output)
    has_product = any(node.op_type in _PRODUCTS and carried.intersection(node.input) for node in body.node)
    return has_product and any(node.op_type in _ACTIVATIONS for node in body.node)
