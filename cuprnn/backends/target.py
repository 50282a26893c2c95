"""`Target`: what the code generator needs to know of a CPU."""

from typing import NamedTuple

LINE = 64  # bytes in a cache line, and in one row of a packed matrix's panel


class Target(NamedTuple):
    """In LLVM's names. `features` is a list such as "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def registers(self) -> int:
        """How many vector registers it has."""
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def instructions(self) -> str:
        return {16: "SSE2", 32: "AVX", 64: "AVX-512"}[self.vector_bytes] if self.is_x86 else "NEON"
