"""From the text of a failure to its cause and the commands that repair it."""

import re
from collections.abc import Callable
from typing import NamedTuple

_FIRST_CUDA_13_CAPABILITY = 75
_REMOVE_CUPY = "pip uninstall -y cupy cupy-cuda11x cupy-cuda12x cupy-cuda13x"
_REMOVE_CUDNN = "pip uninstall -y nvidia-cudnn-cu11 nvidia-cudnn-cu12 nvidia-cudnn-cu13"
_FIND_CUDNN = "ldconfig -p | grep libcudnn; echo $LD_LIBRARY_PATH  # take other copies off the path"
_INSTALL_DRIVER = "sudo ubuntu-drivers install  # on Ubuntu; elsewhere, your system's NVIDIA driver package"
_DOCKER = "docker run --gpus all ...  # in Docker, a container needs this flag"
_NO_FUSED = "The fused kernels cannot run without it, so `auto` takes cuDNN or the slow reference."
_REPORT = "cuprnn check --json > check.json  # attach this to the report"
# `Machine.requirements` fills in the names in braces.
_INSTALL = "pip install {cupy} {cudnn} {bindings}"
_REINSTALL = [_REMOVE_CUPY, _REMOVE_CUDNN, _INSTALL]
# The wheels for two CUDA versions write the same files, so all go before one comes back.
_REINSTALL_CUDNN = [_REMOVE_CUDNN, 'pip install {cudnn} "cuda-pathfinder>=1.7"', _FIND_CUDNN]


class Machine(NamedTuple):
    """What the probes have learnt so far."""

    driver_cuda: int | None = None  # the newest major version of CUDA that the driver runs
    cupy_cuda: int | None = None  # the one that the installed CuPy is for
    capability: int | None = None  # of the first GPU, as in sm_90

    @property
    def old_card(self) -> bool:
        return self.capability is not None and self.capability < _FIRST_CUDA_13_CAPABILITY

    @property
    def cuda(self) -> int:
        """The major version to install: the present one, unless the card or the driver rules it out."""
        if self.old_card or (self.driver_cuda or 13) < 13:
            return 12
        return self.cupy_cuda or (13 if self.driver_cuda else 12)

    @property
    def requirements(self) -> dict[str, str]:
        """What pip has to be asked for here."""
        return {
            "cupy": f'"cupy-cuda{self.cuda}x[ctk]>=14" "cuda-pathfinder>=1.7"',
            "cudnn": f'"nvidia-cudnn-cu{self.cuda}>=9{",<9.11" if self.old_card else ""}"',
            "bindings": '"cuda-bindings>=12.8,<13"' if self.cuda == 12 else '"cuda-bindings>=13"',
        }


class Diagnosis(NamedTuple):
    cause: str
    repair: list[str]


def _match_driver(machine: Machine) -> list[str]:
    wheels_too_new = machine.driver_cuda == 12 and machine.cupy_cuda == 13
    return _REINSTALL if wheels_too_new else [_INSTALL_DRIVER, _DOCKER]


def _match_card(machine: Machine) -> list[str]:
    upgrade = "pip install --upgrade --upgrade-strategy eager {cupy} {cudnn}"
    return _REINSTALL if machine.old_card else [upgrade]


# The first pattern found in "probe's name: error, then output" wins, so the particular come first.
_KNOWN: list[tuple[str, str, list[str] | Callable[[Machine], list[str]]]] = [
    (r"multiple CuPy packages", "Two CuPy packages have overwritten each other's files.", _REINSTALL),
    (r"No module named 'cupy'", "CuPy is not installed.", [_INSTALL]),
    (
        r"SUBLIBRARY_VERSION_MISMATCH",
        "Parts of two different cuDNNs are loaded together: see the paths listed.",
        _REINSTALL_CUDNN,
    ),
    (
        r"Could not load library libcublasLt",
        "cuDNN was built for another major version of CUDA than the other libraries.",
        _REINSTALL_CUDNN,
    ),
    (
        r"Unable to load any of \{libcudnn|SUBLIBRARY_LOADING_FAILED",
        "cuDNN cannot find its own parts: it is incomplete, or a stray copy was loaded first.",
        _REINSTALL_CUDNN,
    ),
    (
        r"DRIVER_MISMATCH|SystemDriverMismatch",
        "The driver was updated, and the kernel still runs the old one.",
        ["sudo reboot"],
    ),
    (
        r"InsufficientDriver|libcuda\.so\.1|nvcuda\.dll|STUB_LIBRARY",
        "There is no NVIDIA driver, or it is too old for the installed CUDA libraries.",
        _match_driver,
    ),
    (
        r"NO_DEVICE|NoDevice",
        "The driver sees no GPU: CUDA_VISIBLE_DEVICES hides it, or the container was not given one.",
        ["unset CUDA_VISIBLE_DEVICES", _DOCKER],
    ),
    (
        r"initialization error|CUDA_ERROR_NOT_INITIALIZED",
        "CUDA could not start. It cannot be used in a process that was forked after its first use.",
        ["nvidia-smi  # if this works, call multiprocessing.set_start_method('spawn') in your program"],
    ),
    (
        r"NO_BINARY_FOR_GPU|NoKernelImage|ARCH_MISMATCH|invalid value for --gpu-architecture",
        "The libraries have no code for this GPU. Blackwell needs CUDA 12.8 or later; "
        "Pascal and Volta need CUDA 12 and cuDNN 9.10 or older.",
        _match_card,
    ),
    (
        r"CUDNN_STATUS_INTERNAL_ERROR|ALLOC_FAILED|OUT_OF_MEMORY|OutOfMemory|MemoryAllocation",
        "Something else has probably taken the GPU's memory. JAX and TensorFlow reserve most of it.",
        [
            "nvidia-smi  # shows who holds the memory",
            "export XLA_PYTHON_CLIENT_PREALLOCATE=false TF_FORCE_GPU_ALLOW_GROWTH=true",
        ],
    ),
    (
        r"failed to load libnvrtc|cannot open source file \"(vector_types|cuda_\w+)\.h|^(NVRTC|cuBLAS):",
        "The CUDA libraries or headers that CuPy needs are missing.",
        [_INSTALL],
    ),
    (r"^CuPy:", "The installed CuPy is too old or damaged.", _REINSTALL),
    (r"^cuDNN:", "cuDNN is missing, too old or damaged.", _REINSTALL_CUDNN),
    (
        r"^cuda-bindings:",
        f"cuda-bindings is missing, too old or damaged. {_NO_FUSED}",
        ["pip install {bindings}"],
    ),
    (
        r"^llvmlite:.*run code that it made",
        f"This system forbids llvmlite to run the code that it makes. {_NO_FUSED}",
        ["getenforce  # SELinux, or a sandbox, must allow executable memory"],
    ),
    (r"^llvmlite:", f"llvmlite is missing or damaged. {_NO_FUSED}", ['pip install "llvmlite>=0.43"']),
    (r"^(driver|GPU):", "The driver does not work.", ["nvidia-smi  # shows its own error", _INSTALL_DRIVER]),
    (
        r"WrongResult",
        "A back end computes wrong numbers here. Use another with backend=, and report this.",
        [_REPORT],
    ),
    (
        r"no answer in",
        "The call hung. The GPU may be busy or stuck.",
        ["nvidia-smi  # shows what else runs on it"],
    ),
]


def diagnose(probe: str, text: str, machine: Machine) -> Diagnosis:
    """Explain the failure of `probe`, from its error and whatever it printed."""
    for pattern, cause, repair in _KNOWN:
        if re.search(pattern, f"{probe}: {text}"):
            commands = repair(machine) if callable(repair) else repair
            return Diagnosis(cause, [each.format(**machine.requirements) for each in commands])
    return Diagnosis("This is not a known fault of the installation. Please report it.", [_REPORT])
