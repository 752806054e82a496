"""fracconv-detect predict"""

import time
from pathlib import Path
from typing import Any

from detectors.errors import UserError
from detectors.inference.annotating import DATA_SET
from detectors.inference.output import count
from detectors.inference.pipeline import Pipeline
from detectors.support.console import progress_bar, say


def predict(
    source: str, out: Path, heatmap: bool, labels: str | None, draw: bool, **settings: Any
) -> None:
    pipeline = Pipeline(warm_up=False, **settings)
    job = pipeline.stream(source, out, heatmap=heatmap, labels=labels, draw=draw)
    began = time.monotonic()
    with progress_bar() as bar:
        task = bar.add_task("Detecting", total=None)
        for _ in job:
            bar.update(task, advance=1, total=job.total)
    seconds, added = time.monotonic() - began, job.listings[0].added
    detections, pictures = added["detection"], added["picture"]
    rate = f"{pictures / seconds:.1f} pictures a second"
    say(
        *job.notes,
        f"Wrote {out}: {count(detections, 'detection')} in "
        f"{count(pictures, 'picture')}, {rate if pictures >= seconds else f'in {seconds:.0f} s'}.",
        *([f"The labels are in {out / DATA_SET}, with copies of the pictures."] if labels else []),
        *(f"Skipped {failure}" for failure in job.skipped[1:]),
    )
    if job.skipped:
        raise UserError(job.skipped[0])
