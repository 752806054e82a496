"""Finding files, and writing them whole or not at all."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from detectors.errors import UserError


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Sorted, with subfolders and links, without hidden files or an archiver's droppings."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not _is_loop(here / name)
        ]
        found += (
            here / name
            for name in names
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes
        )
    return sorted(found, key=str)


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(
        above.resolve().is_relative_to(folder.resolve()) for above in folder.parents
    )


def sha256_of(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**18):  # A scene may be larger than the memory.
            digest.update(piece)
    return digest.digest()


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary name, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The longest names that a file system allows leave no room for a prefix.
    name = os.fsencode(path.name)
    short = path.name if len(name) < 128 else f"{zlib.crc32(name):08x}{path.suffix[:8]}"
    temporary = path.with_name(f".partial-{short}")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path) if error.filename in (None, str(temporary)) else error.filename
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other commands out of a folder. The system frees the lock if the process is killed."""
    if folder.is_file():
        raise UserError(f"--out must be a folder, but {folder} is a file")
    is_new, lock = not folder.exists(), FileLock(folder / ".lock", timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another command is writing to {folder}; choose another --out") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / ".lock").unlink()
            if is_new:
                folder.rmdir()  # Fails unless nothing was written.
        lock.release()
