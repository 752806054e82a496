"""How SimAM's CUDA kernels divide their work: on the chip, in clusters, or in two launches."""

import itertools

import pytest
import torch

from fracconv import simam
from fracconv.ops.clusters import allow_clusters, simam_kernels_work
from tests.emulator.cards import CARDS, KB
from tests.simam.cases import check
from tests.support import DENSE, laid_out, value_and_gradients

GPUS = ("emulated", "emulated-sm120", "cuda")
pytestmark = pytest.mark.backends(*GPUS)


@pytest.fixture(autouse=True)
def clusters(device):
    if device.type == "cuda":  # The self-check sets the switch, so it must come first.
        assert simam_kernels_work(device)
    allow_clusters(torch.empty(0, device=device), True)
    yield
    allow_clusters(torch.empty(0, device=device), True)


def uneven(*shape):
    """Every plane has its own mean, and so has every piece of a plane."""
    ramp = torch.linspace(-2, 2, shape[2])[:, None]
    return torch.randn(shape) + torch.randn(*shape[:2], 1, 1) + ramp


def grids_of(emulated, shape, dtype, layout):
    """(blocks, threads, shared bytes, cluster) of each launch, forward and then backward."""
    formats = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
    x = torch.empty(shape, dtype=dtype, memory_format=formats[layout])
    before = emulated.launches()
    emulated.run_only_outer_blocks(1)
    torch.ops.fracconv.simam_backward(x, x, torch.ops.fracconv.simam(x, 1e-4)[1])
    emulated.run_only_outer_blocks(0)
    return emulated.grids()[before:]


@pytest.mark.small
@pytest.mark.parametrize("allowed", [True, False], ids=["clusters", "no-clusters"])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((1, 32, 48, 48), torch.float32, "channels_last"),
        ((2, 24, 61, 67), torch.bfloat16, "channels_last"),
        ((1, 19, 73, 71), torch.float16, "channels_last"),
        ((1, 3, 255, 257), torch.float16, "contiguous"),
    ],
)
def test_large_slabs(device, shape, dtype, layout, allowed):
    allow_clusters(torch.empty(0, device=device), allowed)
    check(uneven(*shape), device, dtype, layout)


@pytest.mark.backends("emulated-sm120")
@pytest.mark.parametrize("largest", [1, 2, 4, 8])
def test_no_cluster_is_larger_than_the_gpu_allows(emulated, device, largest):
    emulated.set_largest_cluster(largest)
    check(uneven(1, 32, 48, 48), device, torch.float32, "channels_last")
    clusters = {cluster for *_, cluster in emulated.grids()}
    assert max(clusters) <= largest
    assert (max(clusters) > 1) == (largest > 1)


@pytest.mark.backends("emulated-sm120")
@pytest.mark.parametrize("card", ["H100", "RTX 5090"])
def test_the_switch_stops_clusters(emulated, card):
    emulated.attach(CARDS[card])
    for allowed in (False, True):
        allow_clusters(torch.empty(0), allowed)
        grids = grids_of(emulated, (1, 32, 48, 48), torch.float32, "channels_last")
        assert all((cluster > 1) == allowed for *_, cluster in grids)


@pytest.mark.backends("emulated-reversed")
@pytest.mark.parametrize(
    ("shape", "layout"), [((5, 1, 181, 183), "contiguous"), ((5, 16, 49, 47), "channels_last")]
)
def test_slabs_that_are_read_twice_go_in_batches_that_fit_the_cache(
    emulated, device, shape, layout
):
    # A slab is 132 or 147 KB. A third of the cache holds two of them, or one with its gradient.
    emulated.set_l2_bytes(3 * 300 * KB)
    check(uneven(*shape), device, torch.float32, layout)
    assert emulated.launches() == 2 * 3 + 2 * 5


@pytest.mark.backends("emulated-reversed")
def test_pieces_longer_than_a_thread_can_hold(emulated, device):
    check(uneven(1, 64, 85, 83), device, torch.bfloat16, "channels_last")
    blocks, threads, *_ = emulated.grids()[0]
    assert blocks * threads * 128 < 64 * 85 * 83 * 2  # A thread holds 128 bytes.


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("side", [7, 200])
def test_a_flat_plane_of_large_values_has_no_spread(device, layout, side):
    x = laid_out(torch.full((1, 8, side, side), 60000.0, device=device).half(), layout)
    assert torch.equal(simam(x), (x.float() * torch.tensor(0.5).sigmoid()).half())


@pytest.mark.parametrize("shape", [(4, 64, 13, 13), (1, 64, 20, 20), (1, 8, 40, 40)])
@pytest.mark.parametrize("layout", DENSE)
def test_planes_that_fit_on_chip_take_one_launch_each_way(emulated, shape, layout):
    x = laid_out(torch.randn(shape).bfloat16(), layout)
    value_and_gradients(simam, [x], x)
    assert emulated.launches() == 2


@pytest.mark.backends("emulated-sm120")
@pytest.mark.parametrize(("side", "layout"), [(40, "channels_last"), (160, "contiguous")])
def test_100_kb_fit_a_block_of_99(emulated, side, layout):
    emulated.set_largest_cluster(1)
    assert len(grids_of(emulated, (1, 16, side, side), torch.bfloat16, layout)) == 2


def test_one_huge_plane_is_spread_over_many_blocks(emulated):
    assert min(grids_of(emulated, (1, 1, 2048, 2048), torch.bfloat16, "contiguous"))[0] >= 132


@pytest.mark.heavy
@pytest.mark.backends("emulated-sm120")
@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_shared_memory_leaves_room_for_16_warps(emulated, card):
    """Registers do too: the kernels are compiled for blocks of 512 threads."""
    torch.use_deterministic_algorithms(False)  # It would fill every new tensor.
    emulated.attach(card)
    sides = [1, 13, 20, 28, 40, 56, 80, 160, 226]
    cases = itertools.product([3, 64], sides, [torch.bfloat16, torch.float32], DENSE)
    whole = card.shared_bytes + card.reserved_bytes
    for channels, side, dtype, layout in cases:
        for _, threads, shared, _ in grids_of(emulated, (1, channels, side, side), dtype, layout):
            blocks = min(whole // max(shared + card.reserved_bytes, 1), card.resident_blocks)
            assert blocks * threads >= 512, (channels, side, dtype, layout)
