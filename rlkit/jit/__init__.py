"""JIT compilation with numba, and the small kernels that tasks and agents share."""
