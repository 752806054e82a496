import pytest
import torch

from fracconv import simam


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stream", "not the current stream"),
        ("threads", "too many or too few threads"),
        ("blocks", "too large for a CUDA grid"),
        ("shared", "too much shared memory"),
        ("barrier", "some threads skip a barrier"),
        ("shuffle", "some lanes skip a shuffle"),
        ("alignment", "misaligned address"),
        ("unwritten", "shared memory starts as NaN"),
    ],
)
def test_it_refuses_what_a_gpu_would_and_then_carries_on(emulated, fault, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        emulated.misbehave(fault)
    before = emulated.launches()
    assert simam(torch.zeros(1, 1, 4, 4)).eq(0).all()
    assert emulated.launches() == before + 1


def test_outputs_start_out_poisoned(emulated):
    emulated.run_only_outer_blocks(1)
    output = simam(torch.ones(1, 600, 8, 8))
    assert output[0, [0, -1]].isfinite().all()
    assert output[0, 300].isnan().all()
