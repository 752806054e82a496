"""Under torchrun: trains as the JSON says, and saves what each process ended with."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import detectors
from detectors.training.trainer import Trainer

if __name__ == "__main__":
    data, folder, rank = sys.argv[1], Path(sys.argv[2]), os.environ["RANK"]
    with mock.patch.object(Trainer, "run", autospec=True, side_effect=Trainer.run) as spy:
        run = detectors.train(
            data, folder / rank, device="cpu", workers=0, **json.loads(sys.argv[3])
        )
    state, scores = spy.call_args.args[0].state_dict(), [row["ap50"] for row in run.history]
    torch.save([state["model"], state["average"], scores], folder / f"{rank}.pt")
