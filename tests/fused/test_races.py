"""The host's check for races, which every test of the kernels relies on, finds a wait that is missing."""

import shutil

import pytest

from cuprnn.backends.fused.runtime import compiler
from tests.fused.conftest import HOST
from tests.fused.families import FAMILIES
from tests.support import random_case, run

# Each leaves the barriers' counts in balance, so that nothing hangs.
FAULTS = {
    "sums announced before they are stored": (
        "block-specialised",
        "context.cuh",
        {
            "    roles.signal_accumulators();\n": "",
            "accumulators.send(": "roles.signal_accumulators(), accumulators.send(",
        },
    ),
    "partial sums overwritten while another warp forwards them": (
        "interleaved-split-specialised",
        "roles.cuh",
        {
            " + (SPLIT_K > 1) * MMA_THREADS": "",
            "if constexpr (SPLIT_K > 1) signal_go();": "if (SPLIT_K > 1) return;",
        },
    ),
    "one buffer for a cluster's operand": (
        "cluster",
        "operand.cuh",
        {"[buffer_of<OPERAND_BUFFERS>(turn)]": "[0]", "[turn & OPERAND_BUFFERS - 1]": "[0]"},
    ),
}


@pytest.mark.parametrize(("family", "header", "edits"), FAULTS.values(), ids=FAULTS)
def test_a_planted_race_is_found(host_gpu, force, monkeypatch, tmp_path, capfd, family, header, edits):
    kernels = shutil.copytree(compiler.KERNELS, tmp_path / "kernels")
    source = (kernels / "persistent" / header).read_text()
    for right, wrong in edits.items():
        assert right in source
        source = source.replace(right, wrong)
    (kernels / "persistent" / header).write_text(source)
    monkeypatch.setattr(compiler, "KERNELS", kernels)
    host_gpu.folder = tmp_path
    force(FAMILIES[family])
    with pytest.raises(AssertionError, match=r"time_loop of persistent\.cu has a race"):
        run(random_case(precision="float16", hidden_size=48), HOST)
    assert "of a cluster, at byte" in capfd.readouterr().err
