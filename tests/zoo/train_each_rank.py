"""Under torchrun: trains, and saves what each process ended with."""

import os
import sys
import time
from pathlib import Path

import torch

from detectors.cli.train import train
from detectors.training.settings import Settings

if __name__ == "__main__":
    data, out = sys.argv[1], Path(sys.argv[2])
    fixture = Path(__file__).with_name("version-1.safetensors")
    settings = Settings("ms-yolov3", epochs=2, batch_size=4, lr=1e-4, weights=str(fixture))
    trainer = train(data, out, settings, False, "cpu", 0, time.monotonic())
    state = trainer.state_dict()
    scores = [row["ap50"] for row in state["log"]]
    torch.save([state["model"], state["average"], scores], out / f"rank{os.environ['RANK']}.pt")
