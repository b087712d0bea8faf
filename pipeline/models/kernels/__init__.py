"""CPU optimizations that `fast_kernels: false` disables."""
