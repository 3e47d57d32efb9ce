"""From the middle IR to LLVM: what is common, `nvptx` for GPUs, and `host` for the CPU."""
