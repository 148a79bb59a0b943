"""Where and how a model runs: device, precision, modes and faster kernels."""
