"""Feature fusion by discriminant correlation analysis (Haghighat et al., 2016)."""

import torch
from torch import Tensor, nn

from detectors.models.autocast import without_autocast
from detectors.models.boxes import area, box_slices

_MOMENTUM = 0.03
_REFRESH_EVERY = 10
_MAX_RANK = 16
_MAX_GAIN = 4


class _Side(nn.Module):
    """What DCA knows of one of the two maps."""

    sums: Tensor
    mean: Tensor
    project: Tensor
    restore: Tensor
    gain: Tensor

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        rank = min(num_classes, _MAX_RANK)
        self.strength = nn.Parameter(torch.zeros(channels))
        self.register_buffer("sums", torch.zeros(num_classes + 1, channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("project", torch.zeros(rank, channels))
        self.register_buffer("restore", torch.zeros(channels, rank))
        self.register_buffer("gain", torch.zeros(()))

    def scatter_axes(self, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, and the axes and extents of the scatter between the labels' means."""
        total, present = counts.sum(), counts > 1e-8 * counts.sum()
        sums, counts = self.sums.cpu().double()[present], counts[present, None]
        mean = sums.sum(0) / total
        offsets = (counts / total).sqrt() * (sums / counts - mean)
        axes, extents, _ = torch.linalg.svd(offsets.T, full_matrices=False)
        rank = min(int((extents > (1e-3 * extents[0]).clamp(min=1e-6)).sum()), len(sums) - 1)
        return mean, axes[:, :rank], extents[:rank]

    def store(self, mean: Tensor, project: Tensor, restore: Tensor, partner: Tensor) -> None:
        self.mean.copy_(mean)
        self.project[: len(project)] = project
        self.restore[:, : len(project)] = restore
        # The norm of restore @ partner, without forming a matrix of the channels' size.
        norm = torch.linalg.matrix_norm(torch.linalg.qr(restore).R @ partner, 2)
        self.gain.copy_((_MAX_GAIN / norm).clamp(max=1))

    def way_back(self) -> tuple[Tensor, Tensor]:
        """From its own projection to its channels, and from the other map's."""
        own = (self.strength[:, None] * self.restore.clone() / 2).T
        return own, self.gain.clone() * own


class DcaFusion(nn.Module):
    """cat(Y, X), with each map moved along the directions that tell the classes apart in both.

    Our reading: a sample is a cell, and its label is the class of the box over it. DCA leaves at
    most K channels, so its result is carried back and added to the plain concatenation. The layer
    is affine: it can guide training, but adds no capacity.
    """

    counts: Tensor
    products: Tensor
    steps: Tensor
    # How many steps may pass before `steps` is read, which waits for the device.
    unread_steps = 0

    def __init__(self, x_channels: int, y_channels: int, num_classes: int) -> None:
        super().__init__()
        self.x, self.y = _Side(x_channels, num_classes), _Side(y_channels, num_classes)
        self.register_buffer("counts", torch.zeros(num_classes + 1))
        self.register_buffer("products", torch.zeros(x_channels, y_channels))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.unread_steps = _REFRESH_EVERY
        self.register_load_state_dict_post_hook(_read_steps_next)

    def forward(self, x: Tensor, y: Tensor, labels: Tensor | None = None) -> Tensor:
        """`labels` is (N, H, W), with num_classes for background."""
        learning = self.training and labels is not None
        if learning:
            self._count_step()
        with without_autocast(x):
            dtype, split = torch.promote_types(x.dtype, torch.float32), len(self.y.mean)
            # Both maps in each product, since the time goes into passing over them.
            joined = torch.cat([y, x], 1).permute(0, 2, 3, 1)
            pixels = joined.flatten(0, 2).to(dtype)
            pad = nn.functional.pad
            project = torch.cat(
                [pad(self.y.project, (0, len(self.x.mean))), pad(self.x.project, (split, 0))]
            ).to(dtype)
            mean = torch.cat([self.y.mean, self.x.mean]).to(dtype)
            back = torch.cat([torch.cat(self.y.way_back()), torch.cat(self.x.way_back()[::-1])], 1)
            fused = pixels.addmm(pixels @ project.T - project @ mean, back.to(dtype))
            # Only now, so that a batch never sees its own labels.
            if learning and labels is not None:
                self._observe(pixels[:, split:], pixels[:, :split], labels.flatten())
        return fused.to(x.dtype).view_as(joined).permute(0, 3, 1, 2)

    def _count_step(self) -> None:
        if not self.unread_steps:
            if not (since_refresh := int(self.steps) % _REFRESH_EVERY):
                self.refresh()
            self.unread_steps = _REFRESH_EVERY - since_refresh
        self.unread_steps -= 1
        self.steps += 1

    @torch.no_grad()
    def _observe(self, xs: Tensor, ys: Tensor, labels: Tensor) -> None:
        numbers = torch.arange(len(self.counts), device=labels.device)
        members = (labels == numbers[:, None]).to(xs.dtype)
        sums = members.sum(1), members @ xs, members @ ys, xs.T @ ys
        finite = torch.stack([part.isfinite().all() for part in sums]).all()
        for average, part in zip(
            (self.counts, self.x.sums, self.y.sums, self.products), sums, strict=True
        ):
            batch_mean = (part / len(labels)).to(average.dtype)
            average.lerp_(torch.where(finite, batch_mean, average), _MOMENTUM)

    @torch.no_grad()
    def refresh(self) -> None:
        """Solves for the projections, from the statistics so far.

        A singular value decomposition waits for the device anyway, so these small ones run on the
        host.
        """
        for side in (self.x, self.y):
            for buffer in (side.mean, side.project, side.restore, side.gain):
                buffer.zero_()
        counts = self.counts.cpu().double()
        if not counts.sum() > 0:
            return
        mean_x, axes_x, extents_x = self.x.scatter_axes(counts)
        mean_y, axes_y, extents_y = self.y.scatter_axes(counts)
        if not (rank := min(len(extents_x), len(extents_y), _MAX_RANK)):
            return
        whiten_x, whiten_y = (axes_x / extents_x)[:, :rank], (axes_y / extents_y)[:, :rank]
        covariance = self.products.cpu().double() / counts.sum() - mean_x[:, None] * mean_y
        u, strengths, v_t = torch.linalg.svd(whiten_x.T @ covariance @ whiten_y)
        root = strengths.clamp(min=1e-6).sqrt()
        # The paper prints U for both maps; the second must be V.
        project_x, project_y = (whiten_x @ u / root).T, (whiten_y @ v_t.T / root).T
        self.x.store(mean_x, project_x, (axes_x * extents_x)[:, :rank] @ u * root, project_y)
        self.y.store(mean_y, project_y, (axes_y * extents_y)[:, :rank] @ v_t.T * root, project_x)


def _read_steps_next(layer: DcaFusion, _: object) -> None:
    layer.unread_steps = 0


def cell_labels(
    boxes: Tensor, labels: Tensor, shape: tuple[int, int], stride: int, background: int
) -> Tensor:
    """(N, H, W): the class of the smallest box that holds a cell's centre or is centred in it."""
    order = area(boxes).masked_fill(labels < 0, torch.inf).argsort(dim=1, stable=True)
    boxes = boxes.gather(1, order[..., None].expand(-1, -1, 4)) / stride
    labels = nn.functional.pad(labels.gather(1, order), (0, 1), value=-1)
    count = boxes.shape[1]
    ranks = torch.arange(count, device=boxes.device, dtype=torch.int32)[:, None, None]
    winner = ranks.new_full((len(boxes), *shape), count)
    for part in box_slices(count, winner.numel()):
        holds, centred = [], []
        for axis, length in ((1, shape[0]), (0, shape[1])):
            low, high = boxes[:, part, axis, None], boxes[:, part, axis + 2, None]
            cells = torch.arange(length, device=boxes.device)
            holds.append((low <= cells + 0.5) & (cells + 0.5 < high))
            centred.append(cells == ((low + high) / 2).long().clamp(0, length - 1))
        claims = holds[0][..., None] & holds[1][:, :, None]
        claims |= centred[0][..., None] & centred[1][:, :, None]
        winner = torch.minimum(winner, torch.where(claims, ranks[part], count).amin(1))
    found = labels.gather(1, winner.flatten(1).long()).view_as(winner)
    return found.masked_fill(found < 0, background)
