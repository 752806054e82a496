import sys

import pytest
import torch
from PIL import Image, ImageDraw

from examples import find_ships


def test_it_trains_and_draws(tmp_path, monkeypatch, capsys):
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (tmp_path / kind / split).mkdir(parents=True)
        image = Image.new("L", (128, 64))
        image.save(tmp_path / "images" / split / "empty sea.png")
        ImageDraw.Draw(image).rectangle((32, 16, 63, 31), fill=255)
        image.save(tmp_path / "images" / split / "ship.PNG")
        (tmp_path / "labels" / split / "ship.txt").write_bytes(
            b"\xef\xbb\xbf0\t0.375 0.375 0.25 0.25\r\n\r\n"
        )

    (_, none), (pixels, boxes) = find_ships.read_split(tmp_path, "val")
    assert (none.tolist(), boxes.tolist()) == ([], [[64, 32, 128, 64]])
    assert torch.equal(
        pixels[0, [30, 34, 62, 66], 96] > 128, torch.tensor([False, True, True, False])
    )

    monkeypatch.setattr(
        sys, "argv", ["", str(tmp_path), "--minutes=0.001", f"--out={tmp_path / 'out.png'}"]
    )
    find_ships.main()
    losses = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[:8]]
    assert all(0 < loss < 1e4 for loss in losses)
    assert (0, 255, 0) in [
        colour for _, colour in Image.open(tmp_path / "out.png").getcolors(2**20)
    ]


@pytest.mark.parametrize(
    "line", ["0 120 80 30 10", "0 0.5 0.5 0.1", "ship 0.5 0.5 0.1 0.1", "0 nan 0.5 0.1 0.1"]
)
def test_a_bad_label_is_named(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"0 0.5 0.5 0.1 0.1\n{line}\n")
    with pytest.raises(SystemExit, match=r"a\.txt, line 2"):
        find_ships.read_boxes(tmp_path / "a.txt")


def test_learning_fields_alone_widens_them_for_stretched_pictures(tmp_path, monkeypatch):
    """A one-layer network stands in for the download. Its taps 1 pixel apart should go to 2."""
    learn_fields = pytest.importorskip("examples.learn_fields")

    class Network(torch.nn.Sequential):
        def forward(self, images):
            return [super().forward(images)]

    def create_model(*_, **__):
        conv = torch.nn.Conv2d(3, 8, 3, padding=1)
        conv.weight.data -= conv.weight.data.mean((2, 3), keepdim=True)
        return Network(conv)

    torch.manual_seed(0)
    for name in "ab":
        blobs = torch.randint(256, (40, 40, 3), dtype=torch.uint8).numpy()
        Image.fromarray(blobs).resize((200, 200)).save(tmp_path / f"{name}.png")
    moves, plot = {}, learn_fields.plot
    monkeypatch.setattr(learn_fields.timm, "create_model", create_model)
    monkeypatch.setattr(learn_fields, "plot", lambda *a: (moves.update(a[1]), plot(*a)))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--steps=60", f"--out={tmp_path}/f.svg"])
    learn_fields.main()
    assert moves["0"] == [[3, 3], pytest.approx([3, 5], abs=0.4)]
    assert (tmp_path / "f.svg").exists()
