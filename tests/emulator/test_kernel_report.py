"""The kernel report's counters, on kernels and listings that are worked by hand."""

import pytest
import torch

from tests import emulator
from tests.emulator.cards import CARDS
from tools.kernel_report import __main__ as command
from tools.kernel_report import budgets, machine_code
from tools.kernel_report.costs import resident_warps
from tools.kernel_report.instructions import Program
from tools.kernel_report.launches import recorded

pytestmark = pytest.mark.heavy


def counts_of(example, step, blocks=1, accesses=10**9):
    memory = torch.zeros(max(blocks * 32 * step, 1024), dtype=torch.int32)
    with emulator.attached("emulated", traced=True) as gpu, recorded(gpu, accesses) as launches:
        gpu.run_example(example, memory.data_ptr(), blocks, step)
    (launch,) = launches
    return launch.counts, memory


# 32 lanes read and then write four bytes each, and a sector holds eight such.
@pytest.mark.parametrize(("step", "sectors"), [(0, 1), (1, 4), (2, 8), (8, 32), (16, 32)])
def test_a_stride_wastes_sectors(step, sectors):
    counts, _ = counts_of("increment", step)
    assert counts["warp_sectors"] == counts["block_sectors"] == 2 * sectors
    assert (counts["loads"], counts["stores"], counts["shared_loads"]) == (4, 4, 0)


def test_a_block_fetches_a_sector_once_however_often_it_asks():
    counts, _ = counts_of("add_neighbours", 1)  # Elements 0 to 31, then 1 to 32.
    assert (counts["warp_sectors"], counts["block_sectors"]) == (4 + 5, 5)


@pytest.mark.parametrize(
    ("example", "step", "passes", "fewest"),
    [
        ("read_4", 0, 1, 1),  # One word serves every lane.
        ("read_4", 1, 1, 1),
        ("read_4", 2, 2, 1),
        ("read_4", 32, 32, 1),  # A column of a 32 x 32 tile.
        ("read_4", 33, 1, 1),  # The same with a word of padding.
        ("read_8", 1, 2, 2),
        ("read_8", 2, 4, 2),
        ("read_16", 1, 4, 4),
        ("read_16", 8, 32, 4),  # Rows of 128 bytes, as ldmatrix would read them.
        ("read_16", 9, 4, 4),
    ],
)
def test_bank_conflicts(example, step, passes, fewest):
    counts, _ = counts_of(example, step)
    assert (counts["passes"], counts["fewest_passes"]) == (passes, fewest)
    assert counts["shared_loads"] == int(example.removeprefix("read_"))


def test_idle_lanes_barriers_copies_and_shuffles():
    counts, _ = counts_of("half_the_lanes", 3)
    assert (counts["warp_sectors"], counts["stores"], counts["barriers"]) == (3 * 2, 3 * 4, 3)
    assert counts["store_requests"] == 3
    counts, _ = counts_of("copy_twice", 0)  # 512 bytes come in twice, and 1,024 go out.
    assert (counts["copies"], counts["warp_sectors"], counts["block_sectors"]) == (32, 64, 48)
    assert counts_of("shuffle", 1)[0]["shuffles"] == 3


def test_a_sample_of_blocks_stands_for_the_grid():
    counts, memory = counts_of("increment", 1, blocks=1000, accesses=500)
    assert counts["block_sectors"] == 1000 * 8
    ran = memory.view(1000, 32)[:, 0].nonzero()
    assert len(ran) < 10
    assert ran.min() < 250
    assert ran.max() > 750


def test_blocks_that_differ_get_a_larger_sample():
    counts, _ = counts_of("every_other_block", 1, blocks=1000, accesses=100)
    assert counts["block_sectors"] == pytest.approx(500 * 4, rel=0.05)


def test_a_named_call_is_run_once_for_each_grid():
    memory = torch.zeros(64, dtype=torch.int32)
    for blocks in (1, 1, 2):
        with emulator.attached("emulated", traced=True) as gpu, recorded(gpu, 999, "a") as launches:
            gpu.run_example("increment", memory.data_ptr(), blocks, 1)
        assert launches[0].counts["block_sectors"] == 8 * blocks
    assert memory[0] == 2


def test_torchs_ops_count_as_launches_but_views_do_not():
    x, weight = torch.empty(4, 8, 64, 64), torch.empty(16, 8, 1, 1)
    with emulator.attached("emulated", traced=True) as gpu, recorded(gpu, 1) as launches:
        torch.conv2d(x.transpose(2, 3).contiguous(), weight)
    moved = [launch.counts["block_sectors"] * 32 for launch in launches]
    assert moved == [2 * x.nbytes, 3 * x.nbytes + weight.nbytes]


@pytest.mark.parametrize(
    ("card", "registers", "threads", "shared_bytes", "warps"),
    [
        ("H100", 32, 256, 0, 64),
        ("H100", 33, 256, 0, 48),  # Rounded up to 40, so 12 warps a quarter.
        ("H100", 128, 512, 0, 16),
        ("A100", 16, 32, 0, 32),  # At most 32 blocks.
        ("RTX 3090", 32, 128, 49 * 1024, 8),  # With the reserved KB, two just fill 100.
        ("RTX 3090", 32, 128, 50_688, 4),
        ("T4", 32, 128, 32 * 1024, 8),
    ],
)
def test_resident_warps(card, registers, threads, shared_bytes, warps):
    assert resident_warps(CARDS[card], registers, threads, shared_bytes) == warps


LISTING = """
    /*0000*/       S2R R0, SR_TID.X ;
    /*0010*/       CALL.REL.NOINC 0xb0 ;
    /*0020*/       LDG.E.128 R4, [R2.64] ;
    /*0030*/       FFMA R8, R4, R5, R8 ;
    /*0040*/   @P0 BRA 0x20 ;
    /*0050*/  @!P1 BRA 0x70 ;
    /*0060*/       NOP ;
    /*0070*/       STG.E.U16 [R2.64], R8 ;
    /*0080*/   @P2 BRA 0x20 ;
    /*0090*/       EXIT ;
    /*00a0*/       BRA 0xa0;
    /*00b0*/       DFMA R0, R0, R0, R0 ;
    /*00c0*/       RET.REL.NODEC R2 0x0 ;
"""


def test_instructions_follow_from_the_work_that_was_counted():
    # Five stores, each after nine turns of the inner loop. The NOP can be skipped.
    executed = Program(machine_code.parse(LISTING)).executed({"loads": 45 * 16, "stores": 5 * 2})
    in_loops = 45 * 3 + 5 * 3
    assert executed == pytest.approx((4 + in_loops + 1, in_loops, 1, 5))


def test_a_count_outside_its_budget_fails_the_report(monkeypatch, tmp_path, capsys):
    arguments = ["--ops=simam", "--maps=20", "--cards=A100", "--dtypes=float32", "--layouts=NCHW"]
    monkeypatch.setattr(budgets, "BUDGETS", {("simam", "backward"): {"block_bytes": 0.9}})
    with pytest.raises(SystemExit, match=r"simam backward, .* block_bytes is 1(\.0\d)?, against"):
        command.main([*arguments, f"--objects={tmp_path}"])
    assert "Nothing is built for A100" in capsys.readouterr().out
