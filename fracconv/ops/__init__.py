"""The registered ops: schemas, fake kernels, autograd, and the functions that users call."""
