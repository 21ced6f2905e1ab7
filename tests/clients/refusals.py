"""Checks that go past a limit. Each refusal must come by itself and name its cause."""

import contextlib
import itertools
import signal
import socket
import struct

from pamqp.commands import Basic, Channel, Exchange, Queue, Tx
from pamqp.header import ContentHeader

from broker import PATIENCE, eventually
from capped import MEMORY_BYTES, MIB, Bystander, check, declare, request
from raw import Closed, Raw, encode, framed, message

DESCRIPTORS = 256


def refused(broker, words, batches):
    """Sends batches of frames on a new connection, until the broker refuses one in these words."""
    with Raw(broker.port) as client:
        try:
            for batch in batches:
                client.send(batch).sync()
        except Closed as closed:
            code, text = words.split(" ", 1)
            assert str(closed).startswith(code) and text in str(closed), f"expected {words}, got {closed}"
            return
    raise AssertionError(f"nothing was refused with {words}")


def many(make, count=100_000):
    """The frames that `make` gives for each number, in batches."""
    for first in range(0, count, 200):
        yield b"".join(map(make, range(first, first + 200)))


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


def announce(size, channel=1):
    return encode(Basic.Publish(), channel) + encode(ContentHeader(0, size), channel)


@check(quick=True)
def sizes_over_amqp(broker, bystander):
    unfinished = b"".join(encode(Channel.Open(), at) + announce(16 * MIB, at) for at in range(2, 12))
    for words, frames in [
        ("406 larger than configured max size 16777216", announce(16 * MIB + 1)),
        ("406 larger than configured max size 16777216", announce(2**63)),
        ("501 frame too large", struct.pack(">BHI", 3, 1, 2**32 - 1)),
        ("501 frame too large", framed(2, bytes(131_073))),
        ("530 channel_max (2047)", b"".join(encode(Channel.Open(), at) for at in range(2, 2049))),
        ("501 nested", declare("deep", nested(66))),
        ("406 from 0 to 315360000000", declare("old", {"x-message-ttl": 315_360_000_001})),
        ("406 invalid expiration", message("", b"", expiration="315360000001")),
        ("406 from 0 to 255", declare("ranked", {"x-max-priority": 256})),
        ("406 at most 255 bytes", declare("named", {"x-dead-letter-exchange": "x" * 256})),
        ("406 unfinished messages would take more", unfinished),
    ]:
        refused(broker, words, [frames])
        bystander.works()
    large = message("bystander", bytes(MIB))
    refused(broker, "406 commit more often", [encode(Tx.Select()), *[large] * 100])
    bystander.works(bytes(16 * MIB))


@check(quick=True, in_memory=True)
def unacked_messages(broker, bystander):
    fetch = message("held", bytes(MIB)) + encode(Basic.Get(queue="held"))
    refused(broker, "406 ack some first", [declare("held"), *[fetch] * 100])
    bystander.call(Queue.Delete(queue="held"))
    bystander.works()


@check(quick=True, allowed_bytes=MEMORY_BYTES // 10)
def leaked_consumers_and_channels(broker, bystander):
    consume = encode(Basic.Consume(queue="busy", nowait=True))
    refused(broker, "406 channels and consumers take", itertools.chain([declare("busy")], many(lambda _: consume)))
    bystander.works()
    channels = b"".join(encode(Channel.Open(), number) for number in range(2, 2048))
    with contextlib.ExitStack() as connections:
        try:
            for _ in range(100):
                connections.enter_context(Raw(broker.port)).send(channels).sync()
            raise AssertionError("200,000 channels were opened")
        except Closed as closed:
            assert str(closed).startswith("530 NOT_ALLOWED - channels and consumers take"), closed
        bystander.works()


@check(quick=True, allowed_bytes=MEMORY_BYTES * 3 // 10)
def leaked_declarations(broker, bystander):
    """Each kind goes with an exclusive queue or by a delete, which must make room for the next."""
    words = "406 queues, exchanges and bindings take"

    def own(queue, arguments=None):
        return encode(Queue.Declare(queue=queue, exclusive=True, arguments=arguments, nowait=True))

    def bind(number):
        key = f"{number}" + ".word" * 40
        return encode(Queue.Bind(queue="bound", exchange="amq.topic", routing_key=key, nowait=True))

    def has_room():
        with contextlib.suppress(Closed), Raw(broker.port) as client:
            return client.call(Queue.Declare(exclusive=True))

    # These are deleted at the end. They come first, while there is certainly room for them.
    notes = {"notes": "x" * 10_000}
    spares = [f"spare{number}" for number in range(10)]
    for spare in spares:
        bystander.call(Exchange.Declare(exchange=spare, arguments=notes))
    for batches in [
        many(lambda _: own("")),
        many(lambda _: own("", {"x-max-priority": 255})),
        itertools.repeat(own("", {"notes": [None] * 100_000}), 1000),
        itertools.chain([own("bound")], many(bind)),
    ]:
        refused(broker, words, batches)
        bystander.works()
        eventually(has_room, "room for another queue")
    refused(broker, words, many(lambda at: encode(Exchange.Declare(exchange=f"e{at}", arguments=notes, nowait=True))))
    rounds = itertools.count()

    def is_refused_over_http():
        """The queues above are deleted in the background, so room may come back after a refusal."""
        prefix = f"r{next(rounds)}"
        refused(broker, words, many(lambda at: encode(Exchange.Declare(exchange=f"{prefix}-{at}", nowait=True))))
        answers = [request(broker, "PUT", path) for path in [f"vhosts/{prefix}", f"queues/%2F/{prefix}"]]
        return all(status == 503 and "queues, exchanges and bindings take" in text for status, text in answers)

    eventually(is_refused_over_http, "the API to refuse a vhost and a queue")
    bystander.call(Queue.Declare(queue="bystander", durable=True))
    bystander.works()
    for spare in spares:
        bystander.call(Exchange.Delete(exchange=spare))
    # A sample of the history that is under way still holds them.
    eventually(has_room, "the room of the deleted exchanges")


@check(quick=True)
def sizes_over_http(broker, bystander):
    huge, publish = {"Content-Length": str(2**40)}, "exchanges/%2F/amq.direct/publish"
    policy = {"pattern": "x" * 4097, "definition": {"max-length": 1}}
    padded = {"routing_key": "", "payload": "", "properties": {"headers": {"a": "x" * 131_072}}}
    for status, words, *call in [
        (400, "the limit is 1048576", "PUT", "queues/%2F/q", None, huge),
        (400, "the limit is 34603008", "POST", publish, None, huge),
        (400, "bytes; the limit is", "POST", "definitions", None, huge),
        (431, "", "GET", "overview", None, {"Padding": "x" * 140_000}),
        (400, "1 to 255 bytes", "PUT", "queues/%2F/" + "q" * 256),
        (400, "more than 128 KiB", "PUT", "queues/%2F/q", {"arguments": {"a": "x" * 131_072}}),
        (400, "more than 64 deep", "PUT", "queues/%2F/q", {"arguments": nested(66)}),
        (400, "the limit is 255", "POST", publish, {"routing_key": "k" * 256, "payload": ""}),
        (400, "the limit is 131052", "POST", publish, padded),
        (400, "larger than configured max size", "POST", publish, {"routing_key": "", "payload": "x" * (16 * MIB + 1)}),
        (400, "first 100000 messages", "POST", "queues/%2F/bystander/peek", {"offset": 100_000}),
        (400, "page_size", "GET", "queues?page=1&page_size=501"),
        (400, "at most 256 columns", "GET", "queues?columns=" + "a," * 256),
        (400, "longer than 4096 bytes", "PUT", "policies/%2F/p", policy),
        (400, "1 to 4096 bytes", "PUT", "users/u", {"password": "x" * 4097, "tags": ""}),
        (400, "at most 64 tags", "PUT", "users/u", {"password": "x", "tags": [f"t{at}" for at in range(65)]}),
        (400, "limited to 4096 bytes", "PUT", "vhosts/v", {"description": "x" * 4097}),
    ]:
        answer = request(broker, *call)
        assert answer[0] == status and words in answer[1], f"expected {status} {words}, got {answer}"
    bystander.works()


@check(quick=True, in_memory=True)
def too_many_policies(broker, bystander):
    policy = {"pattern": "", "apply-to": "quorum_queues", "definition": {"max-length": 1}}
    policies = [{"vhost": "/", "name": f"p{number}", **policy} for number in range(1000)]
    assert request(broker, "POST", "definitions", {"policies": policies})[0] < 300
    status, text = request(broker, "PUT", "policies/%2F/more", policy)
    assert status == 503 and "has 1000 policies" in text, text
    bystander.works()


@check(allowed_bytes=MEMORY_BYTES * 3 // 10)
def as_many_durable_declarations_as_memory_allows(broker, bystander):
    """Each kind must open again under the same cap."""
    words = "406 queues, exchanges and bindings take"

    def bind(number):
        return encode(Queue.Bind(queue="bystander", exchange="keys", routing_key=str(number), nowait=True))

    bystander.call(Exchange.Declare(exchange="keys", durable=True))
    refused(broker, words, many(bind, 200_000))
    broker.crash()
    with Raw(broker.port) as client:
        client.call(Exchange.Delete(exchange="keys"))
    refused(broker, words, many(lambda at: encode(Queue.Declare(queue=f"q{at}", durable=True, nowait=True))))


@check(allowed_bytes=MEMORY_BYTES * 3 // 10)
def leaked_users_rights_and_policies(broker, _):
    """Each kind is imported until it is refused. The folder must open again under the same cap."""
    words = "users, policies, queues, exchanges and bindings take"
    tags = [f"{at}".ljust(255, "t") for at in range(64)]

    def users(names):
        return {"users": [{"name": name, "tags": tags} for name in names]}

    def rights(pattern):
        def of(names):
            rows = [{"user": name, "vhost": "/", "configure": "", "write": "", "read": pattern + name} for name in names]
            return {"users": [{"name": name} for name in names], "permissions": rows}

        return of

    def policies(names):
        policy = {"vhost": "/", "pattern": "^none", "definition": {"max-length": 1, "remarks": [0] * 10_000}}
        return {"policies": [{"name": name, **policy} for name in names]}

    for make, count in [(users, 200), (rights("^shop"), 500), (rights(r"^(\w{1,255}){1,20}"), 50), (policies, 5)]:
        names = []
        for first in range(0, 20_000, count):
            names += [f"n{at}" for at in range(first, first + count)]
            status, text = request(broker, "POST", "definitions", make(names[first:]))
            if status >= 300:
                break
        assert words in text, text
        assert broker.stop(signal.SIGTERM) == 0
        broker.start()
        with Bystander(broker) as bystander:
            bystander.works()
        assert request(broker, "POST", "users/bulk-delete", {"users": names})[0] < 300
        assert request(broker, "PUT", "users/more", {"tags": ""})[0] < 300


@check()
def deleted_vhosts_leave_no_rights_behind(broker, bystander):
    right = {"configure": r"^(\w{1,255}){1,20}", "write": "", "read": ""}
    for _ in range(100):
        for call in [("PUT", "vhosts/v"), ("PUT", "permissions/v/guest", right), ("DELETE", "vhosts/v")]:
            assert (answer := request(broker, *call))[0] < 300, answer
    bystander.works()


@check(quick=True, descriptors=DESCRIPTORS)
def too_many_connections(broker, bystander):
    with contextlib.ExitStack() as connections:
        try:
            for _ in range(DESCRIPTORS):
                connections.enter_context(Raw(broker.port))
            raise AssertionError("there were more connections than descriptors")
        except Closed as closed:
            assert str(closed).startswith("530") and "connection limit (156) is reached" in str(closed), closed
        for port in [broker.port, broker.http_port] * 100:
            connections.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
        # More than a segment holds, so the store has to open files meanwhile.
        for _ in range(80):
            bystander.works(bytes(MIB))

    def is_let_in():
        with contextlib.suppress(Closed, ConnectionError), Raw(broker.port):
            return True

    eventually(is_let_in, "room for a connection")
    assert request(broker, "GET", "overview")[0] == 200
