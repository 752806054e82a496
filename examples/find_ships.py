"""Trains a tiny one-class detector made of fracconv's three operators, and draws what it finds.

    python examples/find_ships.py DATA --minutes 2

DATA is a YOLO-format folder: images/train, images/val, labels/train and labels/val.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision import ops, utils
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from fracconv import FracConv2d, SimAM, dynamic_k_assign, parameter_groups

SIZE, STRIDE, BATCH = 256, 8, 8
Sample = tuple[Tensor, Tensor]  # A uint8 image, and its boxes as x1, y1, x2, y2 in pixels.


def read_boxes(path: Path) -> Tensor:
    """As fractions of the image. An image without a label file has no boxes."""
    boxes = [torch.empty(0, 4)]
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            _, x, y, width, height = map(float, line.split())
            if not all(-0.1 <= value <= 1.1 for value in (x, y, width, height)):
                raise ValueError
        except ValueError:
            sys.exit(
                f"{path}, line {number}: expected 'class x y width height' in fractions of the "
                f"image, got {line!r}"
            )
        boxes.append(ops.box_convert(torch.tensor([[x, y, width, height]]), "cxcywh", "xyxy"))
    return torch.cat(boxes)


def read_split(folder: Path, split: str) -> list[Sample]:
    samples = []
    for path in sorted((folder / "images" / split).glob("[!.]*")):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp"):
            upright = ImageOps.exif_transpose(Image.open(path))
            if upright.mode.startswith(("I", "F")):
                sys.exit(f"{path}: this example reads 8-bit images only, got mode {upright.mode}")
            image = ImageOps.contain(upright.convert("RGB"), (SIZE, SIZE))
            boxes = read_boxes(folder / "labels" / split / f"{path.stem}.txt") * torch.tensor(
                image.size * 2
            )
            samples.append((pil_to_tensor(image.crop((0, 0, SIZE, SIZE))), boxes))
    if not any(len(boxes) for _, boxes in samples):
        sys.exit(f"found no labelled images in {folder / 'images' / split}")
    return samples


def block(inputs: int, outputs: int, stride: int = 1, field: float | None = None) -> nn.Module:
    conv = FracConv2d(
        inputs, outputs, 3, stride, field=field, learn_field=field is not None, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class Detector(nn.Module):
    points: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            block(3, 16, 2), block(16, 32, 2), block(32, 48, 2), SimAM(e_lambda=0.1)
        )
        self.context = nn.ModuleList(block(48, 48, field=field) for field in (3, 5, 7, 3))
        self.predictor = nn.Conv2d(48, 5, 1)
        cells = (torch.arange(SIZE // STRIDE) + 0.5) * STRIDE
        self.register_buffer("points", torch.cartesian_prod(cells, cells).flip(1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's box (B, A, 4) and logit (B, A, 1)."""
        features = self.stem(images.contiguous(memory_format=torch.channels_last) / 255)
        for layer in self.context:
            features = features + layer(features)
        raw = self.predictor(features).flatten(2).mT
        centres, halves = (
            self.points + raw[..., :2] * STRIDE,
            raw[..., 2:4].clamp(max=4).exp() * STRIDE,
        )
        return torch.cat([centres - halves, centres + halves], 2), raw[..., 4:] - 4.6


def loss_on(model: Detector, batch: list[Sample]) -> Tensor:
    images = torch.stack([image for image, _ in batch])
    truth = nn.utils.rnn.pad_sequence(
        [boxes for _, boxes in batch], batch_first=True, padding_value=math.nan
    )
    if torch.rand(()) < 0.5:
        images, truth = (
            images.flip(3),
            truth[..., [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
            + torch.tensor([SIZE, 0, SIZE, 0]),
        )
    labels = -truth[..., 0].isnan().long()  # Class 0, or -1 for padding.
    boxes, logits = model(images)
    strides = torch.full((len(model.points),), float(STRIDE))
    gt_index, iou = dynamic_k_assign(boxes, logits, None, model.points, strides, truth, labels)

    image, cell = torch.where(gt_index >= 0)
    box_loss = ops.generalized_box_iou_loss(
        boxes[image, cell], truth[image, gt_index[image, cell]], "sum"
    )
    score_loss = F.binary_cross_entropy_with_logits(logits[..., 0], iou, reduction="sum")
    loss: Tensor = (3 * box_loss + score_loss) / max(len(cell), 1)
    return loss


def train(model: Detector, samples: list[Sample], seconds: float) -> None:
    optimizer = torch.optim.AdamW(parameter_groups(model, field_lr=2e-2), lr=4e-3)
    rates = [group["lr"] for group in optimizer.param_groups]
    fields = optimizer.param_groups[1]["params"]
    start, losses, reports = time.monotonic(), [], 0
    while reports < 8:
        progress = (time.monotonic() - start) / seconds
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * max(min(20 * progress, 1 - progress), 0.01)
        loss = loss_on(model, [samples[index] for index in torch.randint(len(samples), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if progress * 8 >= reports + 1:
            sides = "  ".join("{:.2f} x {:.2f}".format(*field.tolist()) for field in fields)
            print(
                f"{progress:4.0%}  loss {sum(losses) / len(losses):.3f}  fields {sides}", flush=True
            )
            losses, reports = [], reports + 1


@torch.no_grad()
def draw(model: Detector, samples: list[Sample], path: Path) -> None:
    """Labels in green and detections in red, on twelve images from across the split."""
    pictures = []
    for image, truth in samples[:: max(len(samples) // 12, 1)][:12]:
        (boxes,), (logits,) = model.eval()(image[None])
        sure = logits[:, 0].sigmoid() > 0.3
        found = boxes[sure][ops.nms(boxes[sure], logits[sure, 0], 0.3)]
        colours = ["lime"] * len(truth) + ["red"] * len(found)
        pictures.append(
            utils.draw_bounding_boxes(image, torch.cat([truth, found]), colors=colours)
            if colours
            else image
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    to_pil_image(utils.make_grid(pictures, nrow=4, pad_value=255)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--out", type=Path, default=Path("results/ships.png"))
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be positive")
    training, validation = read_split(arguments.data, "train"), read_split(arguments.data, "val")
    torch.manual_seed(0)
    model = Detector()
    train(model, training, arguments.minutes * 60)
    draw(model, validation, arguments.out)
    print(f"Saved {arguments.out}")


if __name__ == "__main__":
    main()
