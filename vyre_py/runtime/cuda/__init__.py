"""The CUDA driver API: contexts, streams, memory, tensor maps and launch parameters."""
