"""The folder that predict writes to, where only its own files may be replaced."""

import contextlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import Image

from detectors.errors import UserError, first_line
from detectors.inference.annotating import DATA_SET
from detectors.inference.sources import Source, name_drawing
from detectors.support.files import replacing, sha256_of

LISTING, MAP = "predictions.json", "predictions.geojson"
LEDGER = ".fracconv-written"


class OutputFolder:
    """A file is ours if the ledger lists its name with the hash of its present content.

    A line is added before its file takes its name, so a kill leaves no file of ours unlisted.
    """

    def __init__(self, path: Path) -> None:
        self.path, ledger = path, path / LEDGER
        self.has_ledger = ledger.exists()
        self._written = set(ledger.read_bytes().split(b"\n")) if self.has_ledger else set()

    def is_ours(self, file: Path) -> bool:
        return os.path.isfile(file) and not file.is_symlink() and self._line(file) in self._written

    def holds(self, path: Path, source: Path) -> bool:
        """Whether a file in the folder `source` is the output of an earlier run."""
        if not self.has_ledger:
            return False
        real, inside = Path(os.path.realpath(path)), Path(os.path.realpath(self.path))
        # Drawings are fair input for one who names their own subfolder as the source.
        if inside in Path(os.path.realpath(source)).parents or inside not in real.parents:
            return False
        return inside / DATA_SET in real.parents or self.is_ours(
            self.path / real.relative_to(inside)
        )

    def check_run(self, sources: Sequence[Source], draw: bool) -> None:
        """Refuses the whole run if any of its outputs would replace a file that is not ours."""
        drawings = [name_drawing(one.name) for one in sources]
        if twice := [name for name, count in Counter(drawings).items() if count > 1]:
            raise UserError(f"two sources would both be written as {twice[0]}")
        outputs = (self.path / name for name in [*(drawings if draw else []), LISTING, MAP])
        taken = [path for path in outputs if os.path.lexists(path)]
        files = (one.content for one in sources if taken and isinstance(one.content, Path))
        inputs = {os.path.realpath(path) for path in files}
        for path in taken:
            if os.path.realpath(path) in inputs:
                raise UserError(f"this would replace {path}, an input; choose another --out")
            if path.name in (LISTING, MAP) and path.is_dir():
                raise UserError(f"{path} is a folder; move it, or choose another --out")
            self.check_free(path)

    def check_free(self, file: Path) -> None:
        # A folder in the way is never replaced: it only makes the write fail.
        taken = os.path.islink(file) or (os.path.exists(file) and not os.path.isdir(file))
        if taken and not self.is_ours(file):
            raise UserError(
                f"this would replace {file}, which predict did not write, or which has changed "
                "since; move it, or choose another --out"
            )

    @contextlib.contextmanager
    def writing(self, file: Path, durable: bool = False) -> Iterator[Path]:
        """Yields a temporary name, which becomes `file` if the block succeeds."""
        with replacing(file, durable) as temporary:
            yield temporary
            self.check_free(file)  # It may have appeared during a long run.
            if (line := self._line(file, temporary)) not in self._written:
                with (self.path / LEDGER).open("ab") as ledger:
                    ledger.write(b"\n" + line)  # The break comes first, to end a line cut short.

    def save_picture(self, pixels: np.ndarray, name: str, is_overview: bool) -> None:
        kind = Image.registered_extensions()[os.path.splitext(name)[1].lower()]
        options: dict[str, Any] = {"compress_level": 1} if kind == "PNG" else {}
        if kind == "TIFF" and is_overview:
            options = {"compression": "jpeg", "quality": 92}
        with self.writing(self.path / name) as temporary, temporary.open("w+b") as file:
            try:
                # OpenCV is quicker, but would not say why it refuses a side of over 65,500.
                if kind == "JPEG" and max(pixels.shape) <= 65_500:
                    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
                    file.write(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].data)
                else:
                    Image.fromarray(pixels).save(file, kind, **options)
            except Exception as error:  # Encoders refuse a picture with errors of several types.
                raise OSError(getattr(error, "strerror", None) or first_line(error)) from error

    def _line(self, file: Path, content: Path | None = None) -> bytes:
        name = file.relative_to(self.path).as_posix()
        return json.dumps([name, sha256_of(content or file).hex()]).encode()


class Listing:
    """A JSON list, an entry to a line. Entries wait on disk, so a long video takes no memory."""

    def __init__(self, folder: OutputFolder, name: str, spool: IO[bytes]) -> None:
        self._folder, self.path, self._spool = folder, folder.path / name, spool
        self._files: set[str] = set()
        self._end = 0  # Of the finished files' entries.
        self.added: Counter[str] = Counter()  # Of pictures and detections in those files.
        self._pending: Counter[str] = Counter()
        # Of earlier runs: the number of detections in each file.
        self._kept: Counter[str] = Counter()
        self._replaced: Counter[str] = Counter()

    def add(self, entries: Sequence[dict[str, Any]]) -> None:
        """One picture's."""
        self._pending.update(picture=1, detection=len(entries))
        self._spool.writelines(json.dumps(entry).encode() + b"\n" for entry in entries)

    def finish_file(self, name: str) -> None:
        """What was added since the last file takes the place of this one's earlier entries."""
        self._files.add(name)
        self._end, self.added = self._spool.tell(), self._pending.copy()

    def drop_unfinished(self) -> None:
        self._spool.truncate(self._spool.seek(self._end))
        self._pending = self.added.copy()

    def save(self, head: bytes = b"[", tail: bytes = b"]") -> None:
        self._folder.check_free(self.path)
        self._spool.seek(0)
        with self._folder.writing(self.path, True) as temporary, temporary.open("wb") as file:
            file.write(head)
            for index, entry in enumerate(itertools.chain(self._earlier(), self._spool)):
                file.write((b",\n" if index else b"\n") + entry.rstrip(b",\n"))
            file.write(b"\n" + tail + b"\n")

    def notes(self) -> list[str]:
        wordings = [
            ("Kept {} in {} from earlier runs.", self._kept),
            ("Replaced an earlier run's {} in {} with the new results.", self._replaced),
        ]
        return [
            text.format(count(files.total(), "detection"), count(len(files), "file"))
            for text, files in wordings
            if files
        ]

    def _earlier(self) -> Iterable[bytes]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in filter(lambda line: line.startswith(b"{"), itertools.islice(file, 1, None)):
                entry = json.loads(line.rstrip(b",\n"))
                name = entry.get("properties", entry)["image"]
                (self._replaced if name in self._files else self._kept)[name] += 1
                if name not in self._files:
                    yield line


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
