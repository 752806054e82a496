"""Typical box shapes: k-means under the distance 1 - IoU, and genetic refinement."""

import numpy as np

from detectors.errors import UserError

# More boxes would cost time and move no centre.
MAX_BOXES = 20_000


def shape_iou(sizes: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(k, n): the IoU of boxes that share a centre."""
    shared = np.minimum(centres[:, :1], sizes[:, 0]) * np.minimum(centres[:, 1:], sizes[:, 1])
    overlap: np.ndarray = shared / (
        centres[:, :1] * centres[:, 1:] + sizes[:, 0] * sizes[:, 1] - shared
    )
    return overlap


def usable_sizes(sizes: np.ndarray) -> np.ndarray:
    """The (n, 2) sizes with both sides over 2 pixels, in an order that is not the files'."""
    sizes = sizes[(sizes > 2).all(1)].astype(np.float64)
    sizes = sizes[np.lexsort(sizes.T)]
    return sizes[:: len(sizes) // MAX_BOXES + 1]


def count_distinct(sizes: np.ndarray) -> int:
    return len(np.unique(usable_sizes(sizes), axis=0))


def sort_by_area(sizes: np.ndarray) -> np.ndarray:
    return sizes[np.argsort(sizes.prod(1), kind="stable")]


def k_means(sizes: np.ndarray, k: int, seed: int = 0) -> np.ndarray:
    """(k, 2) centres, sorted by area."""
    if (distinct := count_distinct(sizes)) < k:
        raise UserError(f"{k} clusters need {k} distinct box sizes; there are {distinct}")
    sizes, random = usable_sizes(sizes), np.random.default_rng(seed)
    centres = sizes[[random.integers(len(sizes))]]
    while len(centres) < k:
        weights = (1 - shape_iou(sizes, centres).max(0)) ** 2
        centres = np.vstack([centres, random.choice(sizes, p=weights / weights.sum())])
    previous = np.full(len(sizes), -1)
    for _ in range(300):
        overlap = shape_iou(sizes, centres)
        nearest = overlap.argmax(0)
        if np.array_equal(nearest, previous):
            break
        previous = nearest
        for cluster in range(k):
            members = sizes[nearest == cluster]
            centres[cluster] = members.mean(0) if len(members) else sizes[overlap.max(0).argmin()]
    return sort_by_area(centres)


def fitness(sizes: np.ndarray, anchors: np.ndarray) -> float:
    best = shape_iou(sizes, anchors).max(0)
    return float((best * (best > 0.2)).mean())


def evolve(sizes: np.ndarray, anchors: np.ndarray, generations: int, seed: int = 0) -> np.ndarray:
    """Mutates the anchors at random, and keeps each change that fits the boxes better."""
    sizes, random = usable_sizes(sizes), np.random.default_rng(seed)
    best = fitness(sizes, anchors)
    for _ in range(generations):
        noise = 0.1 * random.random() * random.standard_normal(anchors.shape)
        factors = np.where(random.random(anchors.shape) < 0.9, (1 + noise).clip(0.3, 3), 1)
        mutant = np.maximum(anchors * factors, 2)
        if (score := fitness(sizes, mutant)) > best:
            anchors, best = mutant, score
    return sort_by_area(anchors)
