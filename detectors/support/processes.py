"""Work done in forked processes, which keeps it from the training loop's GIL."""

import contextlib
import gc
import math
import mmap
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np

from detectors.errors import UserError
from detectors.support.console import say

T = TypeVar("T")
R = TypeVar("R")
_START_SECONDS = 5.0


def shared_zeros(shape: tuple[int, ...], dtype: type[np.generic] = np.uint8) -> np.ndarray:
    """An array that processes forked later share. Only the pages that are written take memory.

    It is no file in /dev/shm, so a container's small limit on that does not apply.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1)))


@contextlib.contextmanager
def in_own_process(function: Callable[[T], R]) -> Iterator[Callable[[T], R]]:
    """`function`, run by a process that ends with this one, however that ends.

    Only Linux forks safely. Elsewhere the caller's thread runs it.
    """
    if sys.platform != "linux":
        yield function
        return
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(function, theirs, ours), daemon=True
    )
    process.start()
    theirs.close()

    def call(argument: T) -> R:
        try:
            ours.send(argument)
            result: R | Exception = ours.recv()
        except (EOFError, OSError):
            raise UserError(
                "a worker process has died, perhaps for lack of memory; lower --workers"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    try:
        # A child frees what other threads held, and can hang there, as on PyAV's converter.
        if ours.poll(_START_SECONDS):
            with contextlib.suppress(EOFError):  # The first call reports a dead worker.
                ours.recv()
            yield call
        else:
            process.kill()
            say("A worker process did not start, so a thread does its work, which is slower.")
            yield function
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(function: Callable[[Any], Any], theirs: Connection, parents_end: Connection) -> None:
    parents_end.close()  # Or the pipe would stay open when the parent is killed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    gc.freeze()  # The parent's garbage may hold GPU memory, which a child must not touch.
    with contextlib.suppress(EOFError, OSError):
        theirs.send("started")
        while True:
            argument = theirs.recv()
            try:
                result = function(argument)
            except Exception as error:
                result = error
            theirs.send(result)
