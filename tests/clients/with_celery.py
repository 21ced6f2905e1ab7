"""Celery with its default settings: countdowns, remote control, and a worker that dies in mid-task."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from broker import PATIENCE, eventually
from celery_tasks import add, app, hang_once


@contextlib.contextmanager
def worker(name):
    """Ends with SIGKILL to the worker and its pool, as when a machine fails."""
    # Two processes give a prefetch of 8 on any machine, far below the number of countdowns.
    command = [sys.executable, "-m", "celery", "-A", "celery_tasks", "worker", "-c", "2", "-n", name]
    process = subprocess.Popen(command, cwd=Path(__file__).parent, process_group=0)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def scheduled(name):
    return len((app.control.inspect([name], timeout=5).scheduled() or {}).get(name, []))


with tempfile.TemporaryDirectory() as folder:
    mark = Path(folder, "started")
    with worker("first@test"):
        for number in range(100):
            add.apply_async((number, number), countdown=3600)
        assert add.delay(2, 3).get(PATIENCE) == 5
        eventually(lambda: scheduled("first@test") == 100, "the worker to hold every countdown")
        hung = hang_once.delay(str(mark))
        eventually(mark.exists, "the task to start")

    with worker("second@test"):
        assert hung.get(PATIENCE) is True
        eventually(lambda: scheduled("second@test") == 100, "the countdowns to reach the new worker")
