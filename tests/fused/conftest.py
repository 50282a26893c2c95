import math
import shutil
import sys

import pytest

import cuprnn
from cuprnn import backends
from cuprnn.backends.fused import BACKEND, schedule
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.executable import Launches
from cuprnn.backends.fused.plan import H100
from cuprnn.backends.fused.planner import planner_of
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.interface import Signature, Task, state_buffers
from cuprnn.backends.memory import memory_on
from cuprnn.backends.passes.build import fullest
from tests.fused.host import HostGpu
from tests.support import FUSED, Target, dtype_of

HOST = Target("fused", "cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """g++ takes seconds for each test on the host, so the quick run has only a sample of them.

    A case that is marked for the GPU does not run on the host at all.
    """
    for item in list(items):
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        on_host = target == "host" or "host_gpu" in getattr(item, "fixturenames", ())
        if target == "host" and item.get_closest_marker("gpu"):
            items.remove(item)
        elif on_host and not item.get_closest_marker("sample"):
            item.add_marker(pytest.mark.slow)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture
def host_gpu(monkeypatch, tmp_path_factory, pytestconfig):
    """Makes `backend="fused"` run its kernels on the CPU."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running the kernels on the host needs Linux and g++")
    own = tmp_path_factory.getbasetemp()
    gpu = HostGpu(own.parent if hasattr(pytestconfig, "workerinput") else own)  # one for all workers
    monkeypatch.setattr(gpus, "named", lambda device: gpu)
    monkeypatch.setattr(backends, "GPU_ONLY", ("cudnn",))
    monkeypatch.setattr(memory_on("cpu"), "empty", gpu.empty)
    cuprnn.clear_cache()
    yield gpu
    cuprnn.clear_cache()
    assert gpu.launched


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """The fused kernels, on the CPU and on a GPU."""
    if request.param == "gpu":
        return FUSED
    request.getfixturevalue("host_gpu")
    return HOST


@pytest.fixture
def force(monkeypatch):
    """`force(family)` makes the planner choose within one of `families.FAMILIES`, with cuBLAS around it."""

    def restrict(family):
        if not family.suits(gpus.named("cuda:0").limits.architecture):
            pytest.skip("this GPU has no clusters, or cannot trade registers")
        monkeypatch.setattr(planning, "best_plan", family.plan)
        monkeypatch.setattr(schedule.Estimates, "is_unpadded", lambda *_: False)
        monkeypatch.setattr(planning, "inside_if_faster", lambda *_: None)
        monkeypatch.setattr(planning, "summing_time", lambda *_: math.inf)
        cuprnn.clear_cache()

    yield restrict
    cuprnn.clear_cache()


@pytest.fixture
def planner_on(monkeypatch):
    """`planner_on(spec, precision, limits)` is the planner for a GPU that need not be here. It cannot run."""

    def make(spec, precision, limits=H100, mode="train", **switches):
        monkeypatch.setattr(gpus, "named", lambda device: HostGpu(None, limits))
        cuprnn.clear_cache()
        return planner_of(Task(spec, dtype_of(precision), "cpu", mode, precision == "tf32", **switches))

    yield make
    cuprnn.clear_cache()


def passes_of(task, batch):
    """The executables of forward and, in training, of a backward that gives every gradient."""
    forward = fullest(task)
    inputs = [name for name in forward.buffers if not name.startswith(("y", "final"))]
    backward = Signature((*inputs, "dy", "dw", "dx", *state_buffers("dinitial", task.states)), backward=True)
    return [
        BACKEND.prepare(task, each, batch.bucket)
        for each in (forward, backward)[: 1 + (task.mode == "train")]
    ]


def working_bytes(task, batch):
    return max(each.workspace_bytes(batch) for each in passes_of(task, batch))


@pytest.fixture
def loops_run(monkeypatch):
    """The plan of each time loop of the passes that run."""
    plans, run_first = [], Launches._run_first

    def recording(self, *rest):
        plans.extend(getattr(loop, "plan", None) for loop in self.lowered.scope.loops.values())
        run_first(self, *rest)

    monkeypatch.setattr(Launches, "_run_first", recording)
    return plans
