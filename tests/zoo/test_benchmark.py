"""The zoo's benchmark. Nothing here depends on how fast anything is."""

import torch

from benchmarks import harness, zoo
from benchmarks.harness import OURS


def test_the_kernels_agree_with_the_fallback_and_every_model_finds_boxes():
    torch.manual_seed(0)
    inference, training = zoo.cases(torch.device("cpu"), torch.float32, quick=True)
    names = [one.name for one in training.contenders]
    assert names == [OURS, "baseline", "plain torch", "fallback", "assignment"]
    harness.check(training)
    found = {one.name: one.run() for one in inference.contenders}
    assert all(len(scores) == zoo.COMPARED for images in found.values() for scores in images)
    assert inference.agree(found[OURS], found["fallback"])
    assert not inference.agree(found[OURS], found[OURS][::-1])
