"""The moving average of the weights, which is what gets scored and saved."""

import copy

from detectors.models.detector import Detector
from detectors.support.torch_internals import copy_each, lerp_each


class Average:
    def __init__(self, model: Detector) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        own, live = self.model.state_dict(), model.state_dict()
        blended = {name for name, _ in model.named_parameters()}
        blended |= {name for name in own if name.endswith(("running_mean", "running_var"))}
        # Other buffers are counts, or bases whose signs may flip: a mean of those means nothing.
        self._blended, self._copied = (
            [[state[name] for name in own if (name in blended) == wanted] for state in (own, live)]
            for wanted in (True, False)
        )

    def update(self, memory: float) -> None:
        """`memory` is about how many steps the average spans."""
        lerp_each(self._blended[0], self._blended[1], 1 / max(memory, 1))
        if self._copied[0]:
            copy_each(self._copied[0], self._copied[1])
