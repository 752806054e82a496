"""fracconv-detect models"""

import torch

from detectors.registry import MODELS, create_model
from detectors.support.console import print_table


def models() -> None:
    rows = []
    for name, entry in MODELS.items():
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in create_model(name, 80).parameters())
        rows.append((name, f"{count:,}", entry.paper))
    print_table(("model", "parameters, 80 classes", "paper"), rows)
