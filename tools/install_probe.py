"""Runs in a new environment: each op against a value worked by hand, then the CPU's backend."""

import math

import torch

import fracconv

image, weight = torch.zeros(1, 1, 3, 3), torch.zeros(1, 1, 3, 3, requires_grad=True)
image[0, 0, 1, 1], weight.data[0, 0, 2, 2] = 100, 1
output = fracconv.frac_conv2d(image, weight, field=(2.6, 2.4))  # The last tap is at (0.8, 0.7).
torch.testing.assert_close(output[0, 0, :2, :2], torch.tensor([[56.0, 24], [14, 6]]))
torch.testing.assert_close(
    torch.autograd.grad(output.sum(), weight)[0], torch.full_like(weight, 100)
)

plane = torch.tensor([[[[0.0, 0], [0, 4]]]])  # Mean 1 and variance 4, so the peak's logit is 1.
assert math.isclose(fracconv.simam(plane, 0.5).max(), 4 / (1 + math.exp(-1)), rel_tol=1e-5)

boxes, points = torch.tensor([[[0.0, 0, 8, 8], [0, 0, 16, 8]]]), torch.tensor([[4.0, 4], [12, 4]])
logits, strides, labels = torch.zeros(1, 2, 1), torch.full((2,), 8.0), torch.tensor([[0]])
found = fracconv.dynamic_k_assign(boxes, logits, None, points, strides, boxes[:, 1:], labels)
assert found.gt_index.tolist() == [[-1, 0]]

print(fracconv.backend("cpu"), torch.__version__)
