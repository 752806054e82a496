"""The ops in plain PyTorch, tuned for speed: what runs wherever the kernels do not."""
