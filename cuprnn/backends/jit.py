"""From IR to machine code in this process, by way of the disk cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import threading
from typing import Any

from cuprnn._errors import Unavailable
from cuprnn.backends import disk_cache
from cuprnn.backends.interruptible import interruptibly
from cuprnn.backends.target import Target

_ON_WINDOWS = {"sched_yield": ("kernel32", "SwitchToThread"), "__chkstk": ("ntdll", "__chkstk")}

# A child must not inherit LLVM in the middle of another thread's call.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _llvm() -> Any:
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        raise Unavailable(f"llvmlite did not load: {error}") from error
    if binding.llvm_version_info < (20,):
        binding.initialize()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    if sys.platform == "win32":  # a function whose frame is above a page calls this, to grow the stack
        binding.add_symbol("__chkstk", c_function("__chkstk"))
    return binding


@functools.cache
def host() -> Target:
    """This CPU, or its kind's baseline where its features cannot be had."""
    with _lock:
        llvm, features = _llvm(), ""
        with contextlib.suppress(RuntimeError):
            features = llvm.get_host_cpu_features().flatten()
        return Target(
            llvm.get_process_triple(), llvm.get_host_cpu_name() if features else "generic", features
        )


def machine_for(target: Target) -> Any:
    # In the small code model constants are operands. Elsewhere only the default is known to load.
    is_small = target.is_x86 and sys.platform == "linux"
    model = {"reloc": "pic", "codemodel": "small"} if is_small else {"codemodel": "jitdefault"}
    kind = _llvm().Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, jit=True, **model)


def parsed(text: str, target: Target) -> Any:
    module = _llvm().parse_assembly(text)
    module.triple = target.triple
    module.verify()
    return module


def object_code(text: str, target: Target) -> bytes:
    with _lock, machine_for(target) as machine, parsed(text, target) as module:
        return bytes(machine.emit_object(module))


class Code:
    """Loaded machine code. Its addresses are good while it lives."""

    def __init__(self, text: str) -> None:
        with _lock:
            llvm, target = _llvm(), host()
        name = f"cpu-{hashlib.sha256(f'{llvm.llvm_version_info}{target}{text}'.encode()).hexdigest()[:40]}.o"
        if (compiled := disk_cache.read(name)) is None:
            compiled = interruptibly(lambda: object_code(text, target))
            disk_cache.write(name, compiled)
        with _lock:
            # llvmlite's memory manager keeps code and constants within reach of each other.
            self._engine = llvm.create_mcjit_compiler(parsed("", target), machine_for(target), use_lmm=True)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            return self._engine.get_function_address(name)

    def keep_for_ever(self) -> None:
        """For code that a daemon thread may be in when Python exits."""
        self._engine.detach()


def check() -> None:
    """Raise `Unavailable` if nothing can be compiled and run here."""
    try:
        with _lock:
            _llvm().check_jit_execution()
    except OSError as error:
        raise Unavailable(f"this system does not let a process run code that it made: {error}") from error


@functools.cache
def c_function(name: str) -> int:
    """The address of a function of the C library."""
    file, name = _ON_WINDOWS.get(name, ("ucrtbase", name)) if sys.platform == "win32" else (None, name)
    library = ctypes.CDLL(file)
    try:
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    except AttributeError as error:
        raise Unavailable(f"the C library has no {name}") from error
