"""Video files, a frame at a time."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from detectors.errors import UserError
from detectors.support.files import replacing

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".ts"}
)


class Video:
    def __init__(self, path: Path) -> None:
        # Absolute, or FFmpeg would read a name with a colon as an address.
        self.path, self.capture = path, cv2.VideoCapture(str(path.absolute()))
        if not self.capture.isOpened():
            raise UserError(f"{path}: damaged, or not a video that OpenCV can decode")
        self.rate = self.capture.get(cv2.CAP_PROP_FPS) or 25.0
        self.stated_frames = max(int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def frames(self) -> Iterator[np.ndarray]:
        while (read := self.capture.read())[0]:
            yield cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB)
        self.capture.release()


@contextlib.contextmanager
def writing_video(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends an RGB frame to an MP4 file."""
    writer, count = cv2.VideoWriter(), 0
    with replacing(path) as temporary:
        name = str(temporary.absolute())

        def append(frame: np.ndarray) -> None:
            nonlocal count
            if not count:
                writer.open(name, cv2.VideoWriter.fourcc(*"mp4v"), rate, frame.shape[1::-1])
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
            count += 1

        try:
            yield append
        finally:
            writer.release()
        # OpenCV reports no failure to write.
        if cv2.VideoCapture(name).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise OSError(errno.EIO, "the video could not be written whole", str(path))
