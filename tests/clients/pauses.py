"""Checks that large steps hold up no other client, and that a start and routing cost no more as they grow.

They go by the processor time of a release build, so none is in the quick selection. The machine's other work
does not count towards that time.
"""

import contextlib
import glob
import itertools
import multiprocessing
import os
import signal
import statistics
import time

from pamqp.commands import Basic, Exchange, Queue, Tx

from broker import eventually
from capped import KIB, MIB, Bystander, check
from loads import depth, durable, skip_input, spread, with_new_keys
from raw import Raw, encode, message

ROOMY_BYTES = 3072 * MIB
MAX_WAIT_MS = 100
MANY = 1_000_000


def thread_ms(broker):
    """The processor time that each of the broker's threads has used."""
    used = {}
    for path in glob.glob(f"/proc/{broker.process.pid}/task/*/schedstat"):
        with contextlib.suppress(OSError), open(path) as figures:
            used[path] = int(figures.read().split()[0]) / 1e6
    return used


def confirm_until(broker, is_over, rounds, worst_ms):
    # Connections go to the loops in turn, so there is one on each.
    with Bystander(broker) as one, Bystander(broker) as other:
        while not is_over.is_set():
            for bystander in one, other:
                before = thread_ms(broker)
                assert isinstance(bystander.send(message("bystander", b"", delivery_mode=2)).next(), Basic.Ack)
                worst_ms.value = max(worst_ms.value, *(ms - before.get(at, 0) for at, ms in thread_ms(broker).items()))
            rounds.value += 1
            time.sleep(0.01)


@contextlib.contextmanager
def holding_up_nobody(broker, step):
    """During the block, no thread of the broker may work for over `MAX_WAIT_MS` while another client awaits a confirm."""
    is_over, rounds, worst_ms = multiprocessing.Event(), multiprocessing.Value("i"), multiprocessing.Value("d")
    bystanders = multiprocessing.Process(target=confirm_until, args=(broker, is_over, rounds, worst_ms), daemon=True)
    bystanders.start()
    eventually(lambda: rounds.value > 0, "the bystanders")
    try:
        yield
        seen = rounds.value
        eventually(lambda: rounds.value > seen + 20, "the bystanders")
    finally:
        is_over.set()
        bystanders.join()
    print(f"  {step}: a confirm waited {worst_ms.value:.0f} ms", flush=True)
    assert bystanders.exitcode == 0 and worst_ms.value <= MAX_WAIT_MS


def fill(client, queue, count, content=b"x", **properties):
    for _ in range(count // 10_000):
        client.send(message(queue, content, delivery_mode=2, **properties) * 10_000).sync()


def take_all(client, consumer, queue):
    consumer.send(encode(Basic.Consume(queue=queue)))
    while skip_input([consumer]) or depth(client, queue) > 0:
        pass


@check(memory_bytes=ROOMY_BYTES)
def a_million_come_back_and_are_purged_with_no_pause(broker, client):
    client.send(durable("held", {"x-delivery-limit": 5}))
    with Raw(broker.port) as consumer:
        fill(consumer, "held", MANY)
        take_all(client, consumer, "held")
        with holding_up_nobody(broker, "a lost connection"):
            consumer.socket.shutdown(2)
            eventually(lambda: depth(client, "held") == MANY, "every message to come back")
    with holding_up_nobody(broker, "a purge"):
        assert client.call(Queue.Purge(queue="held")).message_count == MANY


@check(memory_bytes=ROOMY_BYTES)
def a_million_are_committed_and_acked_with_no_pause(broker, client):
    with Raw(broker.port) as publisher, Raw(broker.port) as consumer:
        publisher.send(durable("held")).call(Tx.Select())
        fill(publisher, "held", MANY)
        with holding_up_nobody(broker, "a commit"):
            publisher.call(Tx.Commit())
        take_all(client, consumer, "held")
        with holding_up_nobody(broker, "an ack"):
            consumer.send(encode(Basic.Ack(0, multiple=True))).sync()


@check(memory_bytes=ROOMY_BYTES)
def a_million_keys_are_purged_with_no_pause(broker, _):
    with Raw(broker.port) as client:
        client.send(durable("once", {"x-message-deduplication": True, "x-cache-ttl": 10**8}))
        with holding_up_nobody(broker, "publishing"):
            for batch, _ in zip(with_new_keys("once"), range(MANY // 1000)):
                client.send(batch).sync()
        with holding_up_nobody(broker, "a purge"):
            assert client.call(Queue.Purge(queue="once")).message_count == MANY


@check(memory_bytes=ROOMY_BYTES)
def copies_for_many_queues_are_made_with_no_pause(broker, _):
    with Raw(broker.port) as client:
        spread(client, 10_000)
        with holding_up_nobody(broker, "publishing"):
            client.send(message("", b"x", exchange="wide", delivery_mode=2) * 200).sync()
        client.send(durable("source", {"x-dead-letter-exchange": "wide", "x-message-ttl": 500}))
        with holding_up_nobody(broker, "expiry"):
            client.send(message("source", b"x", delivery_mode=2) * 200)
            eventually(lambda: depth(client, "wide9999") == 400, "every dead letter")


@check(memory_bytes=ROOMY_BYTES)
def many_consumers_and_queues_go_with_no_pause(broker, client):
    def leave(step, frames):
        with Raw(broker.port) as owner:
            owner.send(frames + encode(Basic.Consume(queue="bystander2", nowait=True))).sync()
            with holding_up_nobody(broker, step):
                owner.socket.shutdown(2)
                passive = Queue.Declare(queue="bystander2", passive=True)
                eventually(lambda: client.call(passive).consumer_count == 0, "the connection to go")

    client.send(durable("bystander2"))
    leave("50,000 consumers", encode(Basic.Consume(queue="bystander2", nowait=True)) * 50_000)
    own = encode(Queue.Declare(exclusive=True, nowait=True)) + encode(Queue.Bind(exchange="amq.fanout", nowait=True))
    leave("50,000 exclusive queues", own * 50_000)


@check(memory_bytes=ROOMY_BYTES)
def many_bindings_go_with_no_pause(broker, _):
    binds = (Queue.Bind(queue="bound", exchange="keys", routing_key=str(at), nowait=True) for at in range(100_000))
    declarations = encode(Queue.Declare(queue="bound", nowait=True)) + b"".join(map(encode, binds))
    with Raw(broker.port) as client:
        client.call(Exchange.Declare(exchange="keys"))
        for step, delete in ("a queue", Queue.Delete(queue="bound")), ("an exchange", Exchange.Delete(exchange="keys")):
            client.send(declarations).sync()
            with holding_up_nobody(broker, step):
                client.call(delete)


def first_delivery_seconds(broker):
    """From a start to the first delivery, after a kill and with the folder dropped from the page cache."""
    broker.stop(signal.SIGKILL)
    for path in glob.glob(f"{broker.folder.name}/data/*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.monotonic()
    broker.start()
    with Raw(broker.port) as consumer:
        consumer.call(Basic.Qos(prefetch_count=1))
        consumer.call(Basic.Consume(queue="long"))
        assert isinstance(consumer.next(), Basic.Deliver)
        return time.monotonic() - start


def compare_starts(broker, batches):
    """`batches` have 1,000 messages each for the queue `long`."""
    seconds = []
    for count in 50, 1950:
        with Raw(broker.port) as publisher:
            for batch in itertools.islice(batches, count):
                publisher.send(batch).sync()
            publisher.call(Queue.Declare(queue="bystander", durable=True))
        seconds.append(statistics.median(first_delivery_seconds(broker) for _ in range(3)))
    print(f"  first delivery from 50,000 after {seconds[0]:.2f} s, from 2 million after {seconds[1]:.2f} s", flush=True)
    assert seconds[1] <= 3 * seconds[0]


@check(memory_bytes=ROOMY_BYTES)
def a_start_does_not_wait_for_the_backlog(broker, client):
    client.send(durable("long")).sync()
    compare_starts(broker, itertools.repeat(message("long", bytes(KIB), delivery_mode=2) * 1000))


@check(memory_bytes=ROOMY_BYTES)
def a_start_does_not_wait_for_keys_or_delays(broker, client):
    """Every other batch is delayed."""
    client.send(durable("long", {"x-message-deduplication": True})).sync()
    later = {"x-deliver-at": int(time.time() + 86_400) * 1000}
    pairs = zip(with_new_keys("long", bytes(KIB)), with_new_keys("long", bytes(KIB), later, first=10**8))
    compare_starts(broker, itertools.chain.from_iterable(pairs))


@check(memory_bytes=ROOMY_BYTES)
def routing_by_headers_does_not_grow_with_the_bindings(broker, _):
    def digits(number):
        return {f"h{place}": number // 10**place % 10 for place in range(5)}

    def routing_ms(client, count):
        exchange, numbers = f"by{count}", range(0, 100_000, 100_000 // count)
        client.call(Exchange.Declare(exchange=exchange, exchange_type="headers"))
        binds = (Queue.Bind(queue="sink", exchange=exchange, arguments=digits(at), nowait=True) for at in numbers)
        client.send(b"".join(map(encode, binds))).sync()
        frames = b"".join(message("", b"", exchange=exchange, headers=digits(at)) for at in range(0, 100_000, 10))
        before = sum(thread_ms(broker).values())
        client.send(frames).sync()
        return sum(thread_ms(broker).values()) - before

    with Raw(broker.port) as client:
        client.call(Queue.Declare(queue="sink"))
        few_ms, many_ms = routing_ms(client, 10_000), routing_ms(client, 100_000)
        assert depth(client, "sink") == 20_000 and many_ms <= 4 * few_ms, (few_ms, many_ms)
