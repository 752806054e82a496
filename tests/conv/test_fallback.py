"""Every route of the fallback, whichever its cost model would pick."""

import itertools

import pytest
import torch

from fracconv.fallback import conv
from tests.conv.cases import check

pytestmark = pytest.mark.backends("reference")


@pytest.mark.parametrize("sampled", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_choice_of_axes(device, monkeypatch, sampled, layout, dtype):
    monkeypatch.setattr(conv, "axes_to_sample", lambda *_: sampled)
    options = {"layout": layout, "weight_layout": layout, "dtype": dtype}
    for groups, learned in itertools.product([1, 2, 8], [False, True]):
        options |= {"groups": groups, "learned": learned}
        check(device, (2, 8, 7, 9), 8, (4.4, 6.7), taps=(3, 4), **options)
        check(device, (2, 8, 5, 11), 16, (12.5, 1.6), taps=(2, 3), stride=(2, 3), **options)


@pytest.mark.parametrize("learned", [False, True])
def test_a_half_precision_weight_that_is_folded_in_pieces(device, monkeypatch, learned):
    monkeypatch.setattr(conv, "_PIECE", 200)
    check(device, (2, 8, 7, 9), 11, (2.4, 2.7), dtype=torch.bfloat16, learned=learned)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 3])
def test_a_strided_output_that_is_one_pixel_wide(device, width, dtype, groups):
    """torch's own convolution gets these wrong."""
    options = {"taps": (13, 5) if groups == 1 else (7, 5), "stride": (1, 3), "groups": groups}
    check(device, (2, groups, 8, width), 9 * groups, options["taps"], dtype=dtype, **options)
