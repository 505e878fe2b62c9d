"""What networks are built from: the optimiser, precision, graph replay and kernels."""
