"""`make gpu-check`: tests, sanitizes and times the CUDA kernels on this machine's GPU."""
