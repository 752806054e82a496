import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from detectors.support import processes


def test_work_goes_to_another_process():
    with processes.in_own_process(lambda number: (2 * number, os.getpid())) as call:
        doubled, pid = call(4)
    assert doubled == 8
    assert pid != os.getpid()


def test_a_worker_that_hangs_as_it_starts_is_replaced_by_a_thread(monkeypatch, capsys):
    parent, held = os.getpid(), threading.local()

    class WaitsForItsThreads:
        def __del__(self):
            time.sleep(0 if os.getpid() == parent else 20)

    monkeypatch.setattr(processes, "_START_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lambda: setattr(held, "converter", WaitsForItsThreads())).result()
        with processes.in_own_process(lambda _: os.getpid()) as call:
            assert call(None) == parent
    assert "did not start" in capsys.readouterr().err
