"""What writes LLVM IR, and turns it into machine code. Only `jit` imports llvmlite."""
