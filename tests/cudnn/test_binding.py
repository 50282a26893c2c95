"""The binding and the descriptors against the real library and its headers. No GPU is needed."""

import ctypes
import re
from ctypes import byref, c_int
from pathlib import Path

import numpy as np
import pytest

from cuprnn.backends.cudnn import descriptors, library, plan
from cuprnn.backends.cudnn.descriptors import Algorithm, Net, RnnDescriptor, RowsDescriptor, TensorDescriptor
from tests.support import CELLS, dtype_of

FLOAT32 = np.dtype("float32")
LSTM = Net("lstm", 11, 24, 24, 3, 2, FLOAT32, False)
SETTINGS = "algo cell bias direction input dtype precision math input_size hidden_size proj_size layers"


@pytest.fixture
def headers(cudnn):
    """The text of the headers beside the loaded library, without comments."""
    folder = Path(cudnn._name).parents[1] / "include" if "/" in cudnn._name else Path()
    paths = [folder / f"cudnn_{part}.h" for part in ("graph", "ops", "adv")]
    if not all(path.exists() for path in paths):
        pytest.skip("this cuDNN has no headers beside it")
    return re.sub(r"/\*.*?\*/", "", "\n".join(path.read_text() for path in paths), flags=re.S)


@pytest.fixture
def constants(headers):
    return {name: int(value) for name, value in re.findall(r"CUDNN_(\w+)\s*=\s*(\d+)", headers)}


def declared_kind(parameter):
    if re.search(r"[*\[]|Descriptor_t|Handle_t|Stream_t", parameter):
        return "pointer"
    kinds = {"size_t": ctypes.c_size_t, "long": ctypes.c_ulonglong, "uint32_t": ctypes.c_uint32}
    kinds["float"] = ctypes.c_float
    return next((kinds[word] for word in parameter.split() if word in kinds), c_int)


def bound_kind(argtype):
    return "pointer" if argtype is ctypes.c_void_p or hasattr(argtype, "contents") else argtype


def read_back(cudnn, descriptor):
    values = [c_int() for _ in SETTINGS.split()]
    rest = byref(ctypes.c_void_p()), byref(c_int())
    assert cudnn.cudnnGetRNNDescriptor_v8(descriptor, *map(byref, values), *rest) == 0
    return {name: value.value for name, value in zip(SETTINGS.split(), values, strict=True)}


def test_every_signature_is_the_headers(headers):
    for name, argtypes in library.SIGNATURES.items():
        declared = re.search(rf"\b{name}\(([^)]*)\);", headers).group(1).split(",")
        assert list(map(bound_kind, argtypes)) == list(map(declared_kind, declared)), name


def test_the_remaining_constants_are_the_headers(constants):
    assert {each.name: each for each in Algorithm} == {
        each.name: constants[f"RNN_ALGO_{each.name}"] for each in Algorithm
    }
    assert constants["RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED"] == descriptors.SEQ_MAJOR_PACKED
    assert constants["WGRAD_MODE_ADD"] == plan.ADD_TO_GRADIENT
    assert (constants["FWD_MODE_INFERENCE"], constants["FWD_MODE_TRAINING"]) == (False, True)


@pytest.mark.parametrize("cell", CELLS)
def test_a_descriptor_holds_the_net(cudnn, constants, cell):
    held = read_back(cudnn, RnnDescriptor(LSTM._replace(cell=cell), Algorithm.PERSIST_STATIC))
    names = {"algo": "RNN_ALGO_PERSIST_STATIC", "cell": cell.upper(), "bias": "RNN_DOUBLE_BIAS"}
    names |= {"direction": "BIDIRECTIONAL", "input": "LINEAR_INPUT"}
    expected = {field: constants[name] for field, name in names.items()}
    expected |= {"input_size": 11, "hidden_size": 24, "proj_size": 24, "layers": 3}
    assert {field: held[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("precision", "names"),
    [
        ("float64", ("DATA_DOUBLE", "DATA_DOUBLE", "DEFAULT_MATH")),
        ("float32", ("DATA_FLOAT", "DATA_FLOAT", "FMA_MATH")),
        ("tf32", ("DATA_FLOAT", "DATA_FLOAT", "DEFAULT_MATH")),
        ("float16", ("DATA_HALF", "DATA_FLOAT", "TENSOR_OP_MATH")),
        ("bfloat16", ("DATA_BFLOAT16", "DATA_FLOAT", "TENSOR_OP_MATH")),
    ],
)
def test_each_precision_gets_its_arithmetic(cudnn, constants, precision, names):
    net = LSTM._replace(dtype=dtype_of(precision), tf32=precision == "tf32", state_size=8)
    held = read_back(cudnn, RnnDescriptor(net, Algorithm.STANDARD))
    assert [held["dtype"], held["precision"], held["math"]] == [constants[name] for name in names]
    assert held["proj_size"] == 8


def test_a_refusal_names_the_call_and_the_status(cudnn):
    with pytest.raises(library.CudnnError, match=r"cudnnSetRNNDescriptor_v8 gave .*NOT_SUPPORTED") as caught:
        RnnDescriptor(LSTM._replace(state_size=8), Algorithm.PERSIST_STATIC)
    assert caught.value.refused


def test_rows_hold_their_lengths(cudnn):
    descriptor = RowsDescriptor(FLOAT32, np.array([9, 0, 4, 0, 4])[::2], 13)
    sizes, lengths = [c_int() for _ in range(5)], (c_int * 3)()
    fill = byref(ctypes.c_double())
    assert cudnn.cudnnGetRNNDataDescriptor(descriptor, *map(byref, sizes), 3, lengths, fill) == 0
    assert [size.value for size in sizes[2:]] == [9, 3, 13]
    assert list(lengths) == [9, 4, 4]


def test_the_limit_on_steps_is_cudnns(cudnn):
    RowsDescriptor(FLOAT32, np.array([descriptors.MAX_STEPS]), 4)
    with pytest.raises(library.CudnnError):
        RowsDescriptor(FLOAT32, np.array([descriptors.MAX_STEPS + 1]), 4)


def test_a_descriptor_is_freed_with_its_owner(cudnn):
    descriptor = TensorDescriptor(FLOAT32, (6, 5, 24))
    assert descriptor.shape() == (6, 5, 24)
    free = descriptor.free
    assert free.alive
    del descriptor
    assert not free.alive
