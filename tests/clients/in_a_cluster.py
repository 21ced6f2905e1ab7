"""Celery and aio-pika finish all their work across a kill of the leader and a rolling restart of three nodes."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aio_pika

from broker import cluster_status, eventually, three_nodes

BINARY = sys.argv[1]


def harm(nodes, has_progress):
    def settle():
        eventually(lambda: all(map(cluster_status, nodes.values())), "three healthy nodes")
        has_progress()

    settle()
    nodes[cluster_status(nodes["a"])["leader"]].crash()
    settle()
    for node in nodes.values():
        assert node.stop(signal.SIGTERM) == 0, "a node did not stop cleanly"
        node.start()
        settle()


def with_celery(folder, is_over, sent):
    """Celery is given all three addresses. Each task leaves a file."""
    from celery_tasks import app, touch

    app.conf.broker_transport_options = {"confirm_publish": True}
    command = [sys.executable, "-m", "celery", "-A", "celery_tasks", "worker", "-c", "1"]
    worker = subprocess.Popen(command, cwd=Path(__file__).parent, process_group=0)
    try:
        while not is_over.wait(0.05):
            touch.apply_async([str(folder / str(len(sent)))], retry_policy={"max_retries": 60})
            sent.append(len(sent))
        eventually(lambda: len(os.listdir(folder)) == len(sent), "Celery to finish every task")
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


async def with_aio_pika(url, is_over, sent, done):
    """It has one address, of a node that follows at first."""

    async def work(delivery):
        done.add(int(delivery.body))
        with contextlib.suppress(aio_pika.exceptions.ChannelInvalidStateError, aio_pika.AMQPException):
            await delivery.ack()

    async with await aio_pika.connect_robust(url, reconnect_interval=0.2) as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue("numbers", durable=True)
        await queue.consume(work)
        while not is_over.is_set():
            message = aio_pika.Message(b"%d" % len(sent), delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
            # A publish whose fate is unknown is repeated.
            with contextlib.suppress(aio_pika.exceptions.ChannelInvalidStateError, aio_pika.AMQPException, OSError):
                await channel.default_exchange.publish(message, "numbers", timeout=10)
                sent.append(len(sent))
            await asyncio.sleep(0.01)
        await asyncio.to_thread(eventually, lambda: done >= set(sent), "aio-pika to get every message")


def main():
    with three_nodes(BINARY) as nodes, tempfile.TemporaryDirectory() as folder:
        os.environ["AMQP_URL"] = ";".join(node.url for node in nodes.values())
        folder = Path(folder)
        is_over, tasks, messages, done = threading.Event(), [], [], set()

        def has_progress():
            counts = len(os.listdir(folder)), len(done)
            eventually(lambda: len(os.listdir(folder)) > counts[0] and len(done) > counts[1], "both to go on")
            time.sleep(0.2)

        with ThreadPoolExecutor() as pool:
            clients = [
                pool.submit(with_celery, folder, is_over, tasks),
                pool.submit(asyncio.run, with_aio_pika(nodes["b"].url, is_over, messages, done)),
            ]
            try:
                harm(nodes, has_progress)
            finally:
                is_over.set()
                for client in clients:
                    client.result()
        print(f"{len(tasks)} tasks and {len(messages)} messages")


main()
