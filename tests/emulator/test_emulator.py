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


@pytest.mark.parametrize("groups_left", [0, 1, 2])
def test_copies_land_only_when_they_are_waited_for(emulated, groups_left):
    memory = torch.full((3, 32, 4), 7, dtype=torch.int32)
    emulated.run_example("copy_twice", memory.data_ptr(), 1, groups_left)
    unwritten = [-1] * 4
    assert memory[1].tolist() == [[7, 7, 7, 7] if groups_left < 2 else unwritten] * 32
    assert memory[2].tolist() == [[7, 7, 0, 0] if groups_left < 1 else unwritten] * 32


def test_lanes_exchange_values(emulated):
    memory = torch.zeros(4, 32, dtype=torch.int32)
    emulated.run_example("shuffle", memory.data_ptr(), 1, 2)
    crossed, up, down, ballot = memory.tolist()
    assert crossed[:6] == [2, 3, 0, 1, 6, 7]
    assert up == [0, 1, *range(30)]
    assert down == [*range(2, 32), 30, 31]
    assert ballot == [0b11] * 32
