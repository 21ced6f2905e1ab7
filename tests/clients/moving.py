#!/usr/bin/env python3
"""Follows docs/moving.md under a live application, kills each broker once, and counts what arrived.

Usage: moving.py BINARY PORT HTTP_PORT COMMAND...

COMMAND starts the old broker in the foreground, on those ports of 127.0.0.1 and with `guest` as its administrator.
It is run a second time after the kill, and must find its data again.
"""

import collections
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import pika

from broker import PATIENCE, Broker

PAGE = pathlib.Path(__file__).resolve().parents[2] / "docs" / "moving.md"
PASSWORD = "a pass/word"
VHOST = "web shop"
# Each queue with its type. It gets the messages whose routing key is `order.` and its name.
QUEUES = {"eu": "classic", "us": "quorum"}
BACKLOG = 15_000
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def wait_until(holds, what):
    deadline = time.monotonic() + 5 * PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)


def connect(port):
    login = pika.PlainCredentials("admin", PASSWORD)
    return pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port, VHOST, login))


class Client(threading.Thread):
    """Calls `work` with a channel to the broker at `port`, and again whenever that is lost or the port changes."""

    def __init__(self, port, work):
        super().__init__(daemon=True)
        self.port, self.work = port, work
        self.start()

    def run(self):
        while port := self.port:
            try:
                with connect(port) as connection:
                    self.work(connection.channel(), lambda: self.port == port)
            except (pika.exceptions.AMQPError, OSError):
                time.sleep(0.2)

    def stop(self):
        self.port = None
        self.join()


class Application:
    def __init__(self):
        self.confirmed = {queue: BACKLOG for queue in QUEUES}
        self.received = []

    def publisher(self, port, queue):
        def publish(channel, goes_on):
            channel.confirm_delivery()
            while goes_on():
                channel.basic_publish("orders", f"order.{queue}", str(self.confirmed[queue]), PERSISTENT, True)
                self.confirmed[queue] += 1
                time.sleep(0.01)

        return Client(port, publish)

    def consumer(self, port, queue, seconds_each):
        def consume(channel, goes_on):
            channel.basic_qos(prefetch_count=20)
            for delivery, _, body in channel.consume(queue, inactivity_timeout=0.1):
                if delivery:
                    self.received.append((queue, int(body), delivery.routing_key, port))
                    channel.basic_ack(delivery.delivery_tag)
                    time.sleep(seconds_each)
                if not goes_on():
                    return

        return Client(port, consume)


class Drill:
    def __init__(self, binary, port, http_port, command, new):
        self.binary, self.port, self.command, self.new = binary, port, command, new
        self.old_guest = f"http://127.0.0.1:{http_port}"
        self.old = None
        password = pathlib.Path(new.folder.name, "admin.pass")
        password.write_text(PASSWORD + "\n")
        login = f"?password_file={password}"
        # These take the place of the page's first block.
        self.variables = {
            "login": login,
            "old_api": f"http://admin@127.0.0.1:{http_port}{login}",
            "old_amqp": f"amqp://admin@127.0.0.1:{port}",
            "LEVERET_HTTP_URL": f"http://127.0.0.1:{new.http_port}",
            "PATH": f"{os.path.dirname(binary)}:{os.environ['PATH']}",
        }

    def shell(self, script, text=None):
        ran = subprocess.run(["bash", "-euo", "pipefail", "-c", script], input=text, env=self.variables,
                             cwd=self.new.folder.name, capture_output=True, text=True)
        if ran.returncode != 0:
            raise RuntimeError(f"{script}\n{ran.stderr}")
        return ran.stdout

    def follow(self, step):
        section = re.search(rf"^## {step}\. .*?(?=^## )", PAGE.read_text(), re.S | re.M).group()
        print(section.splitlines()[0], self.shell(re.findall(r"```sh\n(.*?)```", section, re.S)[-1]), sep="\n")

    def start_old(self):
        self.old = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def answers():
            assert self.old.poll() is None, "the old broker has ended"
            asked = subprocess.run([self.binary, "queues", "--url", self.old_guest], capture_output=True)
            return asked.returncode == 0

        wait_until(answers, "the old broker")

    def fill_old(self):
        where = {"vhost": VHOST, "durable": True, "auto_delete": False, "arguments": {}}
        definitions = {
            "vhosts": [{"name": VHOST}],
            "users": [{"name": "admin", "password": PASSWORD, "tags": ["administrator"]}],
            "permissions": [{"user": "admin", "vhost": VHOST, "configure": ".*", "write": ".*", "read": ".*"}],
            "exchanges": [where | {"name": "orders", "type": "topic"}],
            "queues": [where | {"name": name, "arguments": {"x-queue-type": kind}} for name, kind in QUEUES.items()],
            "bindings": [
                where | {"source": "orders", "destination": name, "destination_type": "queue",
                         "routing_key": f"order.{name}"}
                for name in QUEUES
            ],
        }
        self.shell(f"leveret definitions import - --url {self.old_guest}", json.dumps(definitions))
        with connect(self.port) as connection:
            channel = connection.channel()
            channel.tx_select()
            for queue in QUEUES:
                for number in range(BACKLOG):
                    channel.basic_publish("orders", f"order.{queue}", str(number), PERSISTENT)
                    if number % 1000 == 0:
                        channel.tx_commit()
            channel.tx_commit()

    def shovels(self):
        return json.loads(self.shell("leveret shovels --json"))

    def await_flow(self, what):
        """Waits until the shovels have moved some more, and have messages under way."""
        total = lambda shovels, field: sum(shovel[field] for shovel in shovels)
        enough = total(self.shovels(), "forwarded") + BACKLOG // 10
        deadline = time.monotonic() + 5 * PATIENCE
        while total(now := self.shovels(), "forwarded") < enough or total(now, "pending") == 0:
            assert time.monotonic() < deadline, f"the shovels are idle: {now}"
        print(f"{what}, with {total(now, 'forwarded')} moved and {total(now, 'pending')} under way")

    def is_empty(self, port):
        """Asks over AMQP, whose counts do not lag."""
        with connect(port) as connection:
            channel = connection.channel()
            return all(channel.queue_declare(queue, passive=True).method.message_count == 0 for queue in QUEUES)

    def run(self):
        app, old, new = Application(), self.port, self.new.port
        self.start_old()
        self.fill_old()
        publishers = [app.publisher(old, queue) for queue in QUEUES]
        old_consumers = [app.consumer(old, queue, 0.02) for queue in QUEUES]
        self.follow(2)
        new_consumers = [app.consumer(new, queue, 0) for queue in QUEUES]
        self.follow(4)

        self.await_flow("Killing the old broker")
        self.old.kill()
        self.old.wait()
        wait_until(lambda: all(it["state"] == "terminated" for it in self.shovels()), "the shovels to notice")
        print(self.shell("leveret shovels"))
        self.start_old()
        self.await_flow("Killing Leveret")
        self.new.stop(signal.SIGKILL)
        self.new.start()

        wait_until(lambda: self.is_empty(old), "the backlog to move")
        for consumer in old_consumers:
            consumer.stop()
        for publisher in publishers:
            publisher.port = new
            time.sleep(2)
        held = "leveret queues --json --url \"$old_api\" | jq 'map(.messages) | add'"
        wait_until(lambda: self.is_empty(old) and self.shell(held) == "0\n", "the old queues to empty")
        self.follow(6)
        assert self.shovels() == []
        for publisher in publishers:
            publisher.stop()
        wait_until(lambda: self.shell("leveret queues --json | jq 'map(.messages) | add'") == "0\n", "the consumers")
        for consumer in new_consumers:
            consumer.stop()

        copies = collections.Counter((queue, number) for queue, number, _, _ in app.received)
        counts = {
            "confirmed": sum(app.confirmed.values()),
            "consumed from the old broker": sum(port == old for *_, port in app.received),
            "consumed from Leveret": sum(port == new for *_, port in app.received),
            "repeated": len(app.received) - len(copies),
            "lost": sum((queue, n) not in copies for queue, count in app.confirmed.items() for n in range(count)),
            "with another routing key": sum(key != f"order.{queue}" for queue, _, key, _ in app.received),
        }
        print(json.dumps(counts, indent=2))
        return counts["lost"] + counts["with another routing key"] == 0


def main(binary, port, http_port, *command):
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated")
    binary = os.path.realpath(binary)
    with Broker(binary) as new:
        drill = Drill(binary, int(port), int(http_port), command, new)
        try:
            return drill.run()
        finally:
            if drill.old:
                drill.old.terminate()
                drill.old.wait()


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    sys.exit(0 if main(*sys.argv[1:]) else 1)
