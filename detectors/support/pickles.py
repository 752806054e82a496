"""Reads torch's pickle files without running anything in them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detectors.errors import UserError

# YOLOX's trainer stores its best AP as a NumPy number, under NumPy 1's name or 2's.
_make_scalar: Any = np.float64().__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [
    (_make_scalar, "numpy.core.multiarray.scalar"),
    (_make_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]


def read_tensors(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, torch.serialization.safe_globals(_NUMPY_NUMBERS):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(
                f"{path} is damaged, or holds more than tensors and plain values and is not safe "
                "to open"
            ) from None
        except Exception as error:  # A damaged archive fails in many ways.
            raise UserError(f"{path} is damaged or is not a torch file") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named tensors")
    return content
