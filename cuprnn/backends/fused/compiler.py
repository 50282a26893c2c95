"""Kernel sources to machine code, with NVRTC and a cache on disk. Needs no GPU."""

import functools
import hashlib
from pathlib import Path

from cuprnn._errors import Error
from cuprnn.backends import disk_cache
from cuprnn.backends.fused.variant import Settings

KERNELS = Path(__file__).parent / "kernels"
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=--verbose")


def machine_code(source: str, settings: Settings, architecture: int) -> bytes:
    """The cubin of the file `source` in `KERNELS`."""
    identity = repr((source, macros(settings), architecture, _toolchain()))
    name = f"{Path(source).stem}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    cubin = disk_cache.read(name)
    if cubin is None:
        cubin, _ = compile_source(source, settings, architecture)
        disk_cache.write(name, cubin)
    return cubin


def compile_source(source: str, settings: Settings, architecture: int) -> tuple[bytes, str]:
    """The cubin, and the assembler's report on registers and spills."""
    from cupy.cuda import nvrtc

    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # for the trade in registers
    options = [*_OPTIONS, f"--gpu-architecture={target}", f"--include-path={KERNELS}", *macros(settings)]
    program = nvrtc.createProgram((KERNELS / source).read_text("utf-8"), source, (), ())
    try:
        nvrtc.compileProgram(program, options)
        # CuPy takes the last byte, a zero, for a terminator and drops it.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise Error(
            f"NVRTC could not compile {source} for sm_{architecture} ({error}). `cuprnn check` looks for "
            f"the cause, and backend='cudnn' does without it.\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def macros(settings: Settings) -> list[str]:
    return [
        f"-DSET_{name.upper()}={value if isinstance(value, str) else int(value)}"
        for name, value in sorted(settings.items())
    ]


@functools.cache
def _toolchain() -> str:
    """A digest of all else that the machine code depends on."""
    from cupy.cuda import nvrtc

    digest = hashlib.sha256(repr((nvrtc.getVersion(), _OPTIONS)).encode())
    for path in sorted(KERNELS.rglob("*.cu*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
