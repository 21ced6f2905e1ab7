"""A Celery application that sets nothing but the broker's address and where results go."""

import os
import time
from pathlib import Path

from celery import Celery

app = Celery("celery_tasks", broker=os.environ["AMQP_URL"], backend="rpc://")


@app.task
def add(x, y):
    return x + y


@app.task(acks_late=True, bind=True)
def hang_once(task, mark):
    """Hangs the first time, and then says whether it was redelivered."""
    if not Path(mark).exists():
        Path(mark).touch()
        time.sleep(3600)
    return task.request.delivery_info["redelivered"]


@app.task(acks_late=True, ignore_result=True)
def touch(path):
    Path(path).touch()
