"""The folder that predict writes to, where only its own files may be replaced."""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from detectors.errors import UserError
from detectors.inference.predictor import Detections
from detectors.support.files import replacing

LISTING = "predictions.json"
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

    def _line(self, file: Path, content: Path | None = None) -> bytes:
        digest = hashlib.sha256()
        with (content or file).open("rb") as stream:
            while chunk := stream.read(2**18):
                digest.update(chunk)
        return json.dumps([file.relative_to(self.path).as_posix(), digest.hexdigest()]).encode()


class Listing:
    """predictions.json. Entries wait on disk, so a long video takes no more memory than a short."""

    def __init__(self, folder: OutputFolder, class_names: Sequence[str], spool: IO[bytes]) -> None:
        self._folder, self._class_names, self._spool = folder, class_names, spool
        self._files: set[str] = set()
        self.added = 0
        # Of earlier runs: the number of detections in each file.
        self.kept: Counter[str] = Counter()
        self.replaced: Counter[str] = Counter()

    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[None]:
        """What is added in this block replaces the file's earlier entries, all or none."""
        start, added = self._spool.tell(), self.added
        try:
            yield
        except Exception:
            self._spool.truncate(self._spool.seek(start))
            self.added = added
            raise
        self._files.add(name)

    def add(self, found: Detections, **place: Any) -> None:
        for box, score, label in zip(*(part.tolist() for part in found), strict=True):
            facts = {"label": self._class_names[label], "score": round(score, 6)}
            entry = place | facts | {"box": [round(side, 2) for side in box]}
            self._spool.write(json.dumps(entry).encode() + b"\n")
        self.added += len(found.boxes)

    def save(self) -> None:
        path = self._folder.path / LISTING
        self._folder.check_free(path)
        self._spool.seek(0)
        with self._folder.writing(path, durable=True) as temporary, temporary.open("wb") as file:
            file.write(b"[")
            for index, entry in enumerate(itertools.chain(self._earlier(path), self._spool)):
                file.write((b",\n" if index else b"\n") + entry.rstrip(b",\n"))
            file.write(b"\n]\n")

    def _earlier(self, path: Path) -> Iterable[bytes]:
        if not path.exists():
            return
        with path.open("rb") as file:  # It is ours, so it has an entry to a line.
            for entry in (line for line in file if line.startswith(b"{")):
                name = json.loads(entry.rstrip(b",\n"))["image"]
                (self.replaced if name in self._files else self.kept)[name] += 1
                if name not in self._files:
                    yield entry


@contextlib.contextmanager
def open_listing(folder: OutputFolder, class_names: Sequence[str]) -> Iterator[Listing]:
    with tempfile.TemporaryFile(dir=folder.path) as spool:
        yield (listing := Listing(folder, class_names, spool))
        listing.save()
