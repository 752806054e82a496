"""The random sizes of the sweep."""

import math
from random import Random

import torch

LAYOUTS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}
HALVES = (torch.bfloat16, torch.float16)


def log_uniform(random: Random, low: int, high: int) -> int:
    return int(math.exp(random.uniform(math.log(low), math.log(high + 1))))


def channel_count(random: Random) -> int:
    """3 to 1,024. Two in three are a multiple of 8, as in most networks."""
    if random.random() < 1 / 3:
        return log_uniform(random, 3, 1024)
    return 8 * log_uniform(random, 1, 128)


def map_size(random: Random, most: int) -> tuple[int, int]:
    """One in ten is under 5 pixels high, and few are square."""
    height = random.randint(1, 4) if random.random() < 0.1 else log_uniform(random, 5, most)
    return height, min(max(round(height * 2 ** random.uniform(-1, 1)), 1), most)
