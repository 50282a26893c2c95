import dataclasses
import time
import tracemalloc
import warnings

import numpy as np
import pytest

import cuprnn

MEMORY_LIMIT = 256 << 20
SECONDS_LIMIT = 10  # of the processor for one file, so that a busy machine does not matter


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Reading many damaged copies of a file takes seconds."""
    for item in items:
        if "survives_mutation" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


def mutate(data, rng):
    """One of the ways in which files go bad: cut short, bytes changed, a size made huge, a piece moved."""
    data = bytearray(data)
    # Structure lies mostly near the two ends.
    near = int(rng.integers(min(len(data), 2048)))
    at = int(rng.choice([rng.integers(len(data)), near, len(data) - 1 - near]))
    kind = rng.integers(5)
    if kind == 0:
        del data[at:]
    elif kind == 1:
        data[at] ^= 1 << int(rng.integers(8))
    elif kind == 2:
        data[at : at + 4] = rng.bytes(4)
    elif kind == 3:
        extremes = [b"\xff\xff\xff\x7f", b"\x7f\xff\xff\xff", b"\xff" * 4, bytes(4), b"9999"]
        data[at : at + 4] = extremes[rng.integers(len(extremes))]
    else:
        start = int(rng.integers(len(data)))
        data[at : at + int(rng.integers(16))] = data[start : start + int(rng.integers(16))]
    return bytes(data)


def read_everything(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index, layer in enumerate(cuprnn.inspect(path)):
            confirmed = {field: getattr(layer.spec, field) for field in layer.assumed}
            assert cuprnn.load(path, index, **confirmed).spec == layer.spec
        cuprnn.convert.tensors(path)


@pytest.fixture
def survives_mutation(tmp_path):
    """Check that damaged copies of `data` either read or raise one line that names the file.

    `wrap` turns the mutated bytes into the file, to reach a parser behind a zip's checksums. For a model
    of several files, `file` is the one that is damaged and `path` the one that is opened.
    """

    def check(data, count=150, seed=0, wrap=bytes, file=None, path=None):
        file = file or tmp_path / "mutant.bin"
        path = path or file
        file.write_bytes(wrap(data))
        assert cuprnn.inspect(path), "the intact file must hold a layer"
        read_everything(path)
        rng, refused = np.random.default_rng(seed), 0
        tracemalloc.start()
        try:
            for trial in range(count):
                file.write_bytes(wrap(mutate(data, rng)))
                started = time.process_time()
                try:
                    read_everything(path)
                except cuprnn.Error as error:
                    assert path.name in str(error) and "\n" not in str(error), (trial, error)
                    assert not isinstance(error.__cause__, MemoryError | RecursionError), (trial, error)
                    refused += 1
                assert tracemalloc.get_traced_memory()[1] < MEMORY_LIMIT, trial
                assert time.process_time() - started < SECONDS_LIMIT, trial
        finally:
            tracemalloc.stop()
        assert refused, "no mutation was noticed"

    return check


@pytest.fixture
def random_weights():
    """Like `cuprnn.init` in float64, but with no parameter left at zero or one."""

    def draw(cell, input_size=3, hidden_size=5, *, seed=0, dtype="float64", **spec):
        w = cuprnn.init(cell, input_size, hidden_size, dtype=dtype, **spec)
        w.flat = np.random.default_rng(seed).uniform(-0.6, 0.6, w.flat.size)
        return w

    return draw


@pytest.fixture
def assert_same_function():
    """Check that two sets of weights give the same outputs, however they hold their biases."""

    def check(actual, expected, atol=1e-12):
        assert dataclasses.replace(actual.spec, bias=expected.spec.bias) == expected.spec
        x = np.random.default_rng(1).standard_normal((6, 2, expected.spec.input_size))
        ys = [cuprnn.infer(w.to(dtype="float64"), x)[0] for w in (actual, expected)]
        np.testing.assert_allclose(*ys, rtol=0, atol=atol, equal_nan=False)

    return check
