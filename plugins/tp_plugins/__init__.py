"""Private: the operators that a rank runs, one folder each with its contract, PyTorch reference and GPU kernels."""
