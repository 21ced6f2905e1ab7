"""What the checks of the limits share: the caps, a bystander, and the list of checks."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from typing import Callable

from pamqp.commands import Basic, Confirm, Queue

from broker import PATIENCE
from raw import Raw, encode, message

KIB, MIB = 1 << 10, 1 << 20
MEMORY_BYTES = 192 * MIB
# The default `memory_limit` under that cap.
LIMIT_BYTES = MEMORY_BYTES * 2 // 5
LOGIN = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "Content-Type": "application/json"}
CHECKS = []


@dataclass
class Check:
    run: Callable
    # Whether it is in the selection that runs without `--full`.
    quick: bool = False
    in_memory: bool = False
    descriptors: int = 0
    # Its `ulimit -d`, of which `memory_limit` is 40%.
    memory_bytes: int = MEMORY_BYTES
    # What docs/limits.md allows for its queues, consumers and connections, beside `memory_limit`.
    allowed_bytes: int = 0


def check(**options):
    """Lists a function as a check. It is given a broker and a bystander."""
    return lambda run: CHECKS.append(Check(run, **options))


class Bystander(Raw):
    def __init__(self, broker):
        super().__init__(broker.port)
        self.call(Queue.Declare(queue="bystander", durable=True))
        self.call(Confirm.Select())

    def works(self, content=b"alive"):
        assert isinstance(self.send(message("bystander", content, delivery_mode=2)).next(), Basic.Ack)
        assert isinstance(self.call(Basic.Get(queue="bystander", no_ack=True)), Basic.GetOk)


def declare(queue, arguments=None):
    return encode(Queue.Declare(queue=queue, arguments=arguments, nowait=True))


def request(broker, method, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", broker.http_port, PATIENCE)) as connection:
        path = path if path.startswith("/") else "/api/" + path
        connection.request(method, path, body and json.dumps(body), {**LOGIN, **(headers or {})})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
