"""Video files, a frame at a time, through PyAV."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from detectors.data.images import open_regular_file
from detectors.data.rendering import turn_upright
from detectors.errors import UserError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".ts"}
)
# FFmpeg goes by content, so a renamed playlist would have it open other files or addresses.
_THIS_FILE_ONLY = {
    "format_whitelist": "mov,avi,matroska,mpeg,mpegts,asf,flv,ogg,mxf,dv,gif,"
    "h264,hevc,m4v,mpegvideo,mjpeg",
    "protocol_whitelist": "none",
}
_PYAV_VERSION = int(av.__version__.partition(".")[0])
# Before version 19, which Python 3.10 cannot have, PyAV refuses tags that are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV_VERSION < 19 else {}
_LONGEST_SIDE = 16_384
_ENCODING = {"preset": "ultrafast", "qp": "23"}  # Rate control would take as long as the rest.
_TICK = Fraction(1, 90_000)
# The signs of a display matrix's first two rows, for EXIF's orientations 1 to 8.
_MATRICES = [(1, 0, 0, 1), (-1, 0, 0, 1), (-1, 0, 0, -1), (1, 0, 0, -1)]
_MATRICES += [(0, 1, 1, 0), (0, 1, -1, 0), (0, -1, -1, 0), (0, -1, 1, 0)]


class Frame(NamedTuple):
    pixels: np.ndarray  # Upright RGB.
    time: Fraction  # Seconds since the first frame.


class VideoReader:
    def __init__(self, container: InputContainer) -> None:
        self._container, self._stream = container, container.streams.video[0]
        self._stream.codec_context.thread_type = "AUTO"
        self.rate = self._stream.guessed_rate or Fraction(25)
        self.stated_frames = self._stream.frames
        self.pixel_aspect = self._stream.sample_aspect_ratio or Fraction(1)
        self.damage: str | None = None  # Known once the frames have been read.

    def frames(self) -> Iterator[Frame]:
        converter, count, time, last_stamp = VideoReformatter(), 0, Fraction(0), None
        for frame in self._decode():
            # AVI stores no times of display, and FFmpeg's guesses at them come out of order.
            ticks = frame.dts if self._container.format.name == "avi" else frame.pts
            stamp = None if ticks is None else ticks * (self._stream.time_base or 0)
            if count:
                # Stamps may be absent, or start again where two recordings were joined.
                step = Fraction(0 if stamp is None or last_stamp is None else stamp - last_stamp)
                time += max(step, _TICK) if step > 0 else 1 / self.rate
            elif _orientation(frame) > 4:
                self.pixel_aspect = 1 / self.pixel_aspect
            count, last_stamp = count + 1, stamp
            pixels = converter.reformat(frame, format="rgb24").to_ndarray()
            yield Frame(turn_upright(pixels, _orientation(frame)), time)
        if not count:
            raise UserError("no frame could be decoded")
        stated_seconds = (self._container.duration or 0) / av.time_base
        if count < self.stated_frames - 2:
            self.damage = f"it states {self.stated_frames} frames, but {count} could be decoded"
        elif not self.stated_frames and time + 1 / self.rate < stated_seconds - 1:
            self.damage = f"it states {stated_seconds:.1f} s, but ends at {float(time):.1f} s"

    def _decode(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self.damage = "damaged frames were passed over"

    def _packets(self) -> Iterator["av.Packet[VideoStream] | None"]:
        try:
            yield from self._container.demux(self._stream)
        except av.InvalidDataError:
            self.damage = "it breaks off before its end"
            yield None  # Brings out the frames that the decoder still holds.


def _orientation(frame: av.VideoFrame) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    signs = tuple((np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]] / 2**16).round())
    return _MATRICES.index(signs) + 1 if signs in _MATRICES else 1


class VideoWriter:
    """H.264, with each frame at its own time."""

    def __init__(self, container: OutputContainer, source: VideoReader) -> None:
        self._container, self._source = container, source
        self._stream = container.add_stream("libx264", source.rate, _ENCODING)
        self._converter = VideoReformatter()
        self.count = 0

    def append(self, pixels: np.ndarray, time: Fraction) -> None:
        codec = self._stream.codec_context
        if not self.count:
            if max(pixels.shape) > _LONGEST_SIDE:
                raise OSError(f"H.264 takes sides of up to {_LONGEST_SIDE:,} pixels")
            codec.height, codec.width = pixels.shape[:2]
            # The usual half-size colour planes need even sides.
            codec.pix_fmt = "yuv444p" if codec.height % 2 or codec.width % 2 else "yuv420p"
            codec.time_base, codec.sample_aspect_ratio = _TICK, self._source.pixel_aspect
            codec.colorspace = 6  # BT.601, by which the frames are converted.
        (height, width), layout = pixels.shape[:2], "rgb24"
        # Ten times as fast as FFmpeg, but it can lose the colour of a small picture's thin lines.
        if max(height, width) >= 1200 and height % 2 == width % 2 == 0:
            pixels, layout = cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420), "yuv420p"
        frame = av.VideoFrame.from_ndarray(pixels, layout)
        frame = self._converter.reformat(frame, codec.width, codec.height, codec.pix_fmt)
        frame.pts, frame.time_base = int(time / _TICK), _TICK
        self._container.mux(self._stream.encode(frame))
        self.count += 1

    def finish(self) -> None:
        self._container.mux(self._stream.encode(None))


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    # By its descriptor, so that FFmpeg never sees the name, which need not be UTF-8.
    with open_regular_file(path) as named, open(named.fileno(), "rb", closefd=False) as file:
        try:
            container = av.open(file, "r", container_options=_THIS_FILE_ONLY, **_ANY_TAGS)
        except (av.FFmpegError, OSError):
            raise UserError(f"{path}: not a video, or a damaged one") from None
        with container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise UserError(f"{path}: not a video, or not one that FFmpeg can decode")
            try:
                yield VideoReader(container)
            except av.FFmpegError as error:
                raise UserError(f"{path}: cannot convert the video: {error.strerror}") from None


@contextlib.contextmanager
def write_video(path: Path, source: VideoReader) -> Iterator[VideoWriter]:
    with (
        path.open("wb") as named,
        open(named.fileno(), "wb", closefd=False) as file,
        av.open(file, "w", "mp4") as container,
    ):
        yield (writer := VideoWriter(container, source))
        writer.finish()
