"""The stand-ins for mma.sync and ldmatrix put each number in the register that NVIDIA says.

The layouts are facts from CUTLASS: MMA_Traits in include/cute/atom/mma_traits_sm80.hpp, and
Copy_Traits in copy_traits_sm75.hpp beside it. A layout lists (size, stride) for the digits of the
lane's number, lowest first, and then for those of the value's.
"""

import ctypes

import pytest
import torch

pytestmark = pytest.mark.once_per_kind

# Into a matrix that is stored column by column: A is (16, k), B is (8, k), and the sums (16, 8).
HALF_A = [(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]
HALF_B = [(4, 16), (8, 1)], [(2, 8), (2, 64)]
TF32_A = [(4, 16), (8, 1)], [(2, 8), (2, 64)]
TF32_B = [(4, 8), (8, 1)], [(2, 32)]
SUMS = [(4, 32), (8, 1)], [(2, 16), (2, 8)]
# Into the bits of the rows that lanes 0, 1, 2... point at, 128 each.
LOADS = {
    "x2": ([(32, 32)], [(32, 1), (2, 1024)]),
    "x4": ([(32, 32)], [(32, 1), (4, 1024)]),
    "x4.trans": ([(4, 256), (8, 16)], [(16, 1), (2, 128), (4, 1024)]),
}


def positions(layout):
    """(lane, value)"""

    def count_through(digits):
        found = torch.zeros(1, dtype=torch.int64)
        for size, stride in digits:
            found = (torch.arange(size)[:, None] * stride + found).flatten()
        return found

    return count_through(layout[0])[:, None] + count_through(layout[1])


def run(emulated, name, given):
    lanes = torch.zeros(32, 10, dtype=torch.int32)
    words = given.contiguous().view(torch.int32)
    lanes[:, : words.shape[1]] = words
    library = ctypes.CDLL(emulated.__file__)
    assert library.run_instruction(name.encode(), ctypes.c_void_p(lanes.data_ptr())) == 0
    return lanes[:, 6:].contiguous()


@pytest.mark.parametrize(
    ("name", "depth", "a_layout", "b_layout"),
    [
        ("float16", 16, HALF_A, HALF_B),
        ("bfloat16", 16, HALF_A, HALF_B),
        ("float32", 8, TF32_A, TF32_B),
    ],
)
def test_mma_sync(emulated, name, depth, a_layout, b_layout):
    a, b = (torch.randint(-99, 99, (rows, depth)).float() for rows in (16, 8))
    fragments = a.T.flatten()[positions(a_layout)], b.T.flatten()[positions(b_layout)]
    sums = run(emulated, name, torch.cat(fragments, 1).to(getattr(torch, name)))
    assert torch.equal(sums.view(torch.float32), (a @ b.T).T.flatten()[positions(SUMS)])


def test_tf32_ignores_the_low_13_bits(emulated):
    sums = run(emulated, "float32", torch.full((32, 6), 1 + 2**-10 - 2**-23))
    assert sums.view(torch.float32).eq(8).all()


@pytest.mark.parametrize("name", LOADS)
def test_ldmatrix(emulated, name):
    rows = torch.arange(32 * 8, dtype=torch.int16).reshape(32, 8)
    expected = positions(LOADS[name])[:, ::16] // 16
    found = run(emulated, name, rows).view(torch.int16)
    assert torch.equal(found[:, : expected.shape[1]].long(), expected)
