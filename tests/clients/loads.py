"""Checks that load a broker with more than its memory holds. It has to page, pace or hold them, and never abort."""

import contextlib
import itertools
import json
import os
import select
import socket
import threading

from pamqp.commands import Basic, Confirm, Connection, Exchange, Queue, Tx

from broker import eventually
from capped import KIB, LIMIT_BYTES, LOGIN, MEMORY_BYTES, MIB, check, declare, request
from raw import Closed, Raw, encode, message

# With a binding.
QUEUE_BYTES = 3500


@contextlib.contextmanager
def connected(broker, count):
    with contextlib.ExitStack() as connections:
        yield [connections.enter_context(Raw(broker.port)) for _ in range(count)]


def durable(queue, arguments=None):
    return encode(Queue.Declare(queue=queue, durable=True, arguments=arguments, nowait=True))


def depth(client, queue):
    return client.call(Queue.Declare(queue=queue, passive=True)).message_count


def counts(broker, queue):
    return json.loads(request(broker, "GET", f"queues/%2F/{queue}")[1])


def is_alarmed(broker):
    return json.loads(request(broker, "GET", "nodes")[1])[0]["mem_alarm"]


def skip_input(clients):
    """Reads and drops what has come for these clients. Returns whether anything came within a second."""
    readable = select.select([client.socket for client in clients], [], [], 1)[0]
    return sum(len(each.recv(MIB)) for each in readable) > 0


def publish_until_blocked(publisher, batches):
    """Sends batches of 1,000 messages, each after the last is confirmed. Returns how many messages were taken."""
    publisher.call(Confirm.Select())
    taken = 0
    for number, batch in enumerate(batches, 1):
        publisher.send(batch)
        while taken < 1000 * number:
            answer = publisher.next()
            if isinstance(answer, Connection.Blocked):
                return taken
            taken = answer.delivery_tag
    raise AssertionError("the publisher was never held")


def spread(client, queues):
    """Declares the fanout exchange `wide`, with that many durable queues."""
    client.call(Exchange.Declare(exchange="wide", exchange_type="fanout", durable=True))
    for name in map("wide{}".format, range(queues)):
        client.send(encode(Queue.Declare(queue=name, durable=True, nowait=True)))
        client.send(encode(Queue.Bind(queue=name, exchange="wide", nowait=True)))
    client.sync()


@check(quick=True)
def many_open_transactions(broker, bystander):
    with contextlib.ExitStack() as connections:
        clients = [connections.enter_context(Raw(broker.port)) for _ in range(20)]
        for client in clients:
            client.call(Tx.Select())
        for _ in range(30):
            for client in list(clients):
                try:
                    client.send(message("bystander", bytes(MIB))).sync()
                except Closed as closed:
                    assert "all open transactions together" in str(closed), closed
                    clients.remove(client)
        assert 0 < len(clients) < 20
    bystander.works()


@check(quick=True, in_memory=True)
def a_large_message_to_many_consumers_that_do_not_read(broker, bystander):
    with contextlib.ExitStack() as connections:
        clients = [connections.enter_context(Raw(broker.port)) for _ in range(50)]
        for client in clients:
            queue = client.call(Queue.Declare(exclusive=True)).queue
            client.call(Queue.Bind(queue=queue, exchange="amq.fanout"))
            client.call(Basic.Consume(queue=queue, no_ack=True))
        content = message("", bytes(16 * MIB))[len(encode(Basic.Publish())) :]
        bystander.send(encode(Basic.Publish(exchange="amq.fanout")) + content).next()
        for client in clients:
            assert isinstance(client.next(), Basic.Deliver)
        for client in clients:
            client.sync()
    bystander.works()


@check(quick=True)
def a_backlog_goes_to_disk(broker, bystander):
    with Raw(broker.port) as publisher:
        publisher.send(declare("long"))
        for _ in range(2 * MEMORY_BYTES // MIB):
            publisher.send(message("long", bytes(MIB)))
        assert publisher.call(Queue.Purge(queue="long")).message_count == 2 * MEMORY_BYTES // MIB
    bystander.works()


@check(quick=True, in_memory=True)
def a_backlog_with_no_disk_blocks_its_publisher(broker, bystander):
    with Raw(broker.port) as publisher:
        publisher.send(declare("long")).call(Confirm.Select())
        answers = (publisher.send(message("long", bytes(64 << 10))).next() for _ in range(MEMORY_BYTES >> 16))
        blocked = next(answer for answer in answers if not isinstance(answer, Basic.Ack))
        assert (type(blocked), blocked.reason) == (Connection.Blocked, "low on memory")
        status, text = request(broker, "POST", "exchanges/%2F/amq.direct/publish", {"routing_key": "", "payload": ""})
        assert status == 503 and "low on memory" in text
        bystander.call(Queue.Purge(queue="long"))
        assert [type(publisher.next()), type(publisher.next())] == [Connection.Unblocked, Basic.Ack]
    bystander.works()


@check(allowed_bytes=2000 * QUEUE_BYTES)
def small_messages_to_many_queues(broker, bystander):
    """All of the copies together would take more than the cap."""
    with Raw(broker.port) as publisher:
        spread(publisher, 2000)
        publisher.send(message("", b"small", exchange="wide", delivery_mode=2) * 700)
        bystander.works()
        assert publisher.call(Queue.Declare(queue="wide1999", passive=True)).message_count == 700


@check()
def small_messages_that_expire_together_into_many_queues(broker, bystander):
    with Raw(broker.port) as publisher:
        spread(publisher, 500)
        arguments = {"x-dead-letter-exchange": "wide"}
        publisher.call(Queue.Declare(queue="source", durable=True, arguments=arguments))
        publisher.send(message("source", b"first", expiration="1000"))
        publisher.send(message("source", b"small", delivery_mode=2, expiration="1") * 3000)
        depth = Queue.Declare(queue="wide499", passive=True)
        eventually(lambda: publisher.call(depth).message_count == 3001, "every dead letter")
    bystander.works()


@check(in_memory=True)
def the_smallest_messages_with_no_disk(broker, bystander):
    with Raw(broker.port) as publisher:
        publisher.send(declare("long"))
        assert publish_until_blocked(publisher, [message("long", b"x") * 1000] * 3000) > LIMIT_BYTES // 100
        bystander.call(Queue.Purge(queue="long"))
    bystander.works()


@check()
def the_largest_properties_in_every_priority(broker, bystander):
    with Raw(broker.port) as publisher:
        publisher.send(durable("ranked", {"x-max-priority": 255}))
        for number in range(2560):
            publisher.send(message("ranked", b"", delivery_mode=2, priority=number % 256, headers={"a": "x" * 131_000}))
        assert depth(publisher, "ranked") == 2560
        bystander.works()
        publisher.send(encode(Basic.Get(queue="ranked", no_ack=True)) * 1000).sync()


@check(quick=True)
def the_largest_bodies_from_many_publishers_at_once(broker, bystander):
    frames = message("large", bytes(16 * MIB), delivery_mode=2)
    with connected(broker, 16) as publishers:
        publishers[0].send(durable("large")).sync()
        threads = [threading.Thread(target=publisher.send, args=[frames]) for publisher in publishers]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
        eventually(lambda: depth(bystander, "large") == 16, "every message")
    bystander.works()


@check(allowed_bytes=2000 * QUEUE_BYTES)
def a_small_backlog_in_each_of_many_queues(broker, bystander):
    names = [f"q{number}" for number in range(2000)]
    with Raw(broker.port) as publisher:
        publisher.send(b"".join(map(durable, names)))
        round_ = b"".join(message(name, bytes(4 * KIB), delivery_mode=2) for name in names)
        for _ in range(25):
            publisher.send(round_)
        assert depth(publisher, names[-1]) == 25
    bystander.works()


@check(quick=True, allowed_bytes=100 * QUEUE_BYTES)
def large_messages_that_many_clients_hold_unacked(broker, bystander):
    with connected(broker, 50) as clients:
        spread(clients[0], 100)
        for _ in range(2):
            bystander.send(message("", bytes(4 * MIB), exchange="wide", delivery_mode=2)).next()
        for number, client in enumerate(clients):
            client.send(encode(Basic.Get(queue=f"wide{number}"))).sync()
        bystander.works()


@check()
def disk_and_memory_come_back_while_small_writes_go_on(broker, bystander):
    def disk_bytes():
        with contextlib.suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in os.scandir(f"{broker.folder.name}/data") if file.name != "reserve")

    idle_bytes = broker.status_bytes("VmRSS")
    with Raw(broker.port) as publisher:
        publisher.send(durable("kept") + b"".join(durable(f"burst{number}") for number in range(20)))
        for number in range(20):
            publisher.send(message(f"burst{number}", bytes(KIB), delivery_mode=2) * 20_000)
            publisher.send(message("kept", b"x", delivery_mode=2))
        publisher.sync()
        burst_bytes = broker.status_bytes("VmRSS") - idle_bytes
        for number in range(20):
            publisher.call(Queue.Purge(queue=f"burst{number}"))

    def have_come_back():
        bystander.works()
        is_small = broker.status_bytes("VmRSS") - idle_bytes < burst_bytes / 2
        return is_small and (disk_bytes() or MEMORY_BYTES) < 80 * MIB

    eventually(have_come_back, "room on the disk and in memory")
    assert depth(bystander, "kept") == 20


@contextlib.contextmanager
def hold_a_backlog_unacked(broker, bystander, content, count, arguments=None):
    """Ten consumers with no prefetch take all that they are given. The block runs once they are given no more."""
    with Raw(broker.port) as publisher:
        publisher.send(durable("held", arguments))
        for _ in range(count // 1000):
            publisher.send(message("held", content, delivery_mode=2) * 1000)
        publisher.sync()
    with connected(broker, 10) as consumers:
        for consumer in consumers:
            consumer.send(encode(Basic.Consume(queue="held")))
        while skip_input(consumers):
            pass
        yield
    eventually(lambda: depth(bystander, "held") == count, "every message to come back")
    bystander.works()


@check(quick=True)
def consumers_that_never_ack_hold_no_publisher(broker, bystander):
    with hold_a_backlog_unacked(broker, bystander, bytes(16 * KIB), 14_000):
        eventually(lambda: depth(bystander, "held") == 0, "every message to go out")
        bystander.works()


@check()
def consumers_that_never_ack_the_smallest_messages(broker, bystander):
    with hold_a_backlog_unacked(broker, bystander, b"x", 1_500_000):
        assert depth(bystander, "held") > 0


@check()
def consumers_that_never_ack_under_a_timeout(broker, bystander):
    with hold_a_backlog_unacked(broker, bystander, bytes(200), 800_000, {"x-consumer-timeout": 10**7}):
        assert depth(bystander, "held") > 0


@check(quick=True)
def messages_behind_a_key_and_in_a_retry_in_many_queues(broker, bystander):
    content = bytes(64 * KIB)
    with Raw(broker.port) as client:
        for number in range(20):
            keyed, retried = f"keyed{number}", f"retried{number}"
            client.send(durable(keyed, {"x-group-header": "key"}) + durable(retried, {"x-delayed-retry-min": 10**6}))
            client.send(message(keyed, content, delivery_mode=2, headers={"key": 1}) * 100)
            client.send(message(retried, content, delivery_mode=2) * 100)
            client.send(encode(Basic.Get(queue=retried)) * 100 + encode(Basic.Nack(0, multiple=True))).sync()
    assert counts(broker, "retried19")["messages"] == 100
    bystander.works()


@check()
def delayed_messages_go_to_disk(broker, bystander):
    with Raw(broker.port) as publisher:
        kind = {"exchange_type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
        publisher.call(Exchange.Declare(exchange="later", durable=True, **kind))
        for _ in range(500):
            publisher.send(message("", bytes(500), exchange="later", delivery_mode=2, headers={"x-delay": 10**7}) * 1000)
        publisher.sync()
    bystander.works()


def with_new_keys(queue, content=b"x", headers=None, first=0):
    """Batches of 1,000 messages, each with a deduplication key of its own."""
    headers = {"x-deduplication-header": "@" * 9, **(headers or {})}
    head, tail = message(queue, content, delivery_mode=2, headers=headers).split(b"@" * 9)
    for start in range(first, first + 5_000_000, 1000):
        yield b"".join(b"%s%09d%s" % (head, number, tail) for number in range(start, start + 1000))


@check()
def deduplicated_messages_up_to_the_alarm(broker, bystander):
    with Raw(broker.port) as publisher:
        publisher.send(durable("once", {"x-message-deduplication": True}))
        taken = publish_until_blocked(publisher, with_new_keys("once"))
    assert taken > LIMIT_BYTES // 120
    broker.crash()
    with Raw(broker.port) as client:
        assert client.call(Queue.Purge(queue="once")).message_count >= taken


@check()
def remembered_deduplication_keys(broker, bystander):
    with connected(broker, 2) as (publisher, consumer):
        publisher.send(durable("once", {"x-message-deduplication": True, "x-cache-ttl": 10**8})).sync()
        consumer.send(encode(Basic.Consume(queue="once", no_ack=True)))
        for batch in itertools.islice(with_new_keys("once"), 1000):
            publisher.send(batch).sync()
            skip_input([consumer])
        bystander.works()


def reject_into_many_queues(broker, one_by_one):
    with Raw(broker.port) as client:
        spread(client, 1000)
        client.send(durable("source", {"x-dead-letter-exchange": "wide"}))
        client.send(message("source", b"small", delivery_mode=2) * 3000 + encode(Basic.Get(queue="source")) * 3000).sync()
        rejects = (Basic.Reject(tag, requeue=False) for tag in range(1, 3001))
        client.send(b"".join(map(encode, rejects if one_by_one else [Basic.Nack(0, multiple=True, requeue=False)])))
        client.call(Queue.Delete(queue="source"))
        assert depth(client, "wide999") == 3000


@check(allowed_bytes=1000 * QUEUE_BYTES)
def one_nack_of_many_messages_into_many_queues(broker, bystander):
    reject_into_many_queues(broker, one_by_one=False)


@check(allowed_bytes=1000 * QUEUE_BYTES)
def many_rejects_into_many_queues(broker, bystander):
    reject_into_many_queues(broker, one_by_one=True)


@check(quick=True, in_memory=True, allowed_bytes=500 * QUEUE_BYTES)
def messages_that_expire_into_many_queues_with_no_disk(broker, bystander):
    with Raw(broker.port) as publisher:
        spread(publisher, 500)
        publisher.send(declare("source", {"x-dead-letter-exchange": "wide"}))
        publisher.send(message("source", b"first", expiration="1000") + message("source", b"small", expiration="1") * 10_000)
        eventually(lambda: is_alarmed(broker), "the alarm")
        for number in range(1, 500):
            publisher.call(Queue.Delete(queue=f"wide{number}"))
        eventually(lambda: depth(publisher, "wide0") == 10_001, "every dead letter")
    bystander.works()


@check(allowed_bytes=1000 * QUEUE_BYTES)
def the_largest_commits(broker, bystander):
    count = LIMIT_BYTES // 2 // (64 + 96) // 1000
    with Raw(broker.port) as publisher:
        spread(publisher, 1000)
        publisher.call(Tx.Select())
        publisher.send(message("", b"x", exchange="wide", delivery_mode=2) * count).call(Tx.Commit())
        publisher.send(message("wide0", b"x", delivery_mode=2) * (1000 * count)).call(Tx.Commit())
        assert depth(publisher, "wide0") == 1001 * count
    bystander.works()


@check(quick=True, in_memory=True, allowed_bytes=MEMORY_BYTES // 10 + 400 * 128 * KIB)
def many_publishers_that_an_alarm_holds(broker, bystander):
    with connected(broker, 400) as publishers:
        publishers[0].send(declare("long"))
        publish_until_blocked(publishers[0], [message("long", bytes(200)) * 1000] * 1000)
        for publisher in publishers[1:]:
            publisher.socket.setblocking(False)
        frames = message("nowhere", bytes(KIB)) * 500
        for publisher in publishers[1:]:
            publisher.socket.send(frames)
        assert is_alarmed(broker)
        bystander.call(Queue.Purge(queue="long"))
        bystander.works()


@check(in_memory=True, allowed_bytes=MEMORY_BYTES // 5)
def as_many_consumers_as_memory_allows_all_of_them_busy(broker, bystander):
    with Raw(broker.port) as consumers:
        consumers.send(declare("busy") + encode(Basic.Consume(queue="busy", no_ack=True, nowait=True)) * 7000).sync()
        with Raw(broker.port) as publisher:
            for _ in range(100):
                publisher.send(message("busy", b"x") * 7000).sync()
                skip_input([consumers])
        while skip_input([consumers]):
            pass
        assert depth(bystander, "busy") == 0
    bystander.works()


@check(allowed_bytes=20_000 * 2560)
def listings_of_as_many_queues_as_memory_allows(broker, bystander):
    with Raw(broker.port) as client:
        client.send(b"".join(durable(f"q{number}") for number in range(20_000))).sync()
    for path in ["queues", "definitions", "bindings"]:
        status, text = request(broker, "GET", path)
        assert status == 200 and '"q19999"' in text
    bystander.works()


@check(descriptors=256)
def http_clients_that_do_not_read(broker, bystander):
    with Raw(broker.port) as publisher:
        publisher.send(declare("large") + message("large", bytes(6 * MIB))).sync()
    head = ["POST /api/queues/%2F/large/peek HTTP/1.1", "Host: 127.0.0.1", "Content-Length: 11"]
    head += map(": ".join, LOGIN.items())
    with contextlib.ExitStack() as connections:
        for _ in range(32):
            client = connections.enter_context(socket.create_connection(("127.0.0.1", broker.http_port)))
            client.sendall("\r\n".join([*head, "", '{"count":1}']).encode())
        assert request(broker, "GET", "/health")[0] == 200
        bystander.works()
