"""The DistributedDataParallel example, with two ranks on the CPU."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks.torch_support import assert_all_close, torch

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "distributed.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
def test_two_ranks_average_to_the_gradient_of_one_process(tmp_path):
    file = tmp_path / "gradients.pt"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    subprocess.run(
        [*torchrun, *address, EXAMPLE, "--cpu", "--updates=1", f"--gradients={file}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": path},
        check=True,
        timeout=300,
    )

    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    model = example["Model"]()
    example["loss_of"](model, 0, slice(None), "cpu").backward()
    averaged = torch.load(file)
    assert list(averaged) == [name for name, _ in model.named_parameters()]
    assert_all_close(list(averaged.values()), [p.grad for p in model.parameters()], "float32")
