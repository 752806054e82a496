"""The convolution on a GPU, put together from the steps in csrc/conv/conv.h."""
