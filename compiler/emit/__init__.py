"""From terms to the numba kernels that fill their tables."""
