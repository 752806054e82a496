"""The weights that Megvii trained on COCO (Apache-2.0), and their .pth format."""

import http.client
import sys
from pathlib import Path

import torch
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from detectors.errors import UserError, first_line
from detectors.models.detector import State
from detectors.support.pickles import read_tensors

RELEASE = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
SHA256 = {
    "nano": "cd28f55fbbc1829f99d9ac9b38a16d259a22889739c8728ea877610201feff7b",
    "tiny": "9de513de589ac98bb92d3bca53b5af7b9acfa9b0bacb831f7999d0f7afaee8f0",
    "s": "f55ded7181e1b0c13285c56e7790b8f0e8f8db590fe4edb37f0b7f345c913a30",
}
IMAGE_SIZES = {"nano": 416, "tiny": 416, "s": 640}
# torchvision's list begins with the background, and has gaps for the ids that COCO never used.
CLASS_NAMES: list[str] = [
    name for name in FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"
]


def cached(size: str) -> Path:
    # An earlier release has files of the same names, which expect other input. Hence the hash.
    return Path(torch.hub.get_dir(), "checkpoints", f"yolox_{size}-{SHA256[size][:8]}.pth")


def download(size: str) -> Path:
    """The file in torch's cache, which only ever takes a whole and unchanged one."""
    path, address = cached(size), f"{RELEASE}/yolox_{size}.pth"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(address, str(path), SHA256[size], sys.stderr.isatty())
        except (OSError, http.client.HTTPException, RuntimeError) as error:
            raise UserError(
                f"could not download {address} ({first_line(error)}). Try again, or fetch it by "
                f"other means and save it as {path}"
            ) from error
    return path


def read_state(path: Path) -> State:
    content = read_tensors(path)
    state = content.get("model", content)
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise UserError(f"{path} holds no YOLOX weights")
    return dict(state)
