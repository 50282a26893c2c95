"""What the driver is handed for a launch, read back as cuda.h lays it out. Needs the bindings, but no GPU."""

import ctypes
import struct

import pytest

from cuprnn.backends.fused.runtime import driver
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel

pytest.importorskip("cuda.bindings.driver")

CONFIG = struct.Struct("7I2PI")  # grid, block, shared bytes, stream, attributes, their count
ATTRIBUTE = struct.Struct("I4x3I52x")  # its kind, and the first words of its value
COOPERATIVE, CLUSTER_DIMENSION, PROGRAMMATIC = 2, 4, 6


@pytest.mark.parametrize(
    ("cluster", "cooperative", "expected"),
    [
        (1, False, []),
        (1, True, [(COOPERATIVE, 1, 0, 0)]),
        (3, False, [(CLUSTER_DIMENSION, 3, 1, 1)]),
        (3, True, [(COOPERATIVE, 1, 0, 0), (CLUSTER_DIMENSION, 3, 1, 1)]),
    ],
)
@pytest.mark.parametrize("early", [False, True])
def test_the_launch_config_in_memory(cluster, cooperative, expected, early):
    expected = expected + [(PROGRAMMATIC, 1, 0, 0)] * (early and not cooperative)
    config = driver.launch_config(
        Kernel(Source("probe.cu"), "probe", 96, 2048, cluster, cooperative, early), 12
    )
    # A recording writes each call's stream through this address.
    ctypes.c_uint64.from_address(config.hStream.getPtr()).value = 77
    *fields, attributes, count = CONFIG.unpack(ctypes.string_at(config.getPtr(), CONFIG.size))
    assert fields == [12, 1, 1, 96, 1, 1, 2048, 77]
    assert list(ATTRIBUTE.iter_unpack(ctypes.string_at(attributes, count * ATTRIBUTE.size))) == expected
