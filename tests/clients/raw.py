"""A client that sends whatever frames it is told to, in bulk, and shows the broker's own words."""

import socket
import struct

from pamqp import body, frame, header
from pamqp.commands import Basic, Channel, Connection

from broker import PATIENCE


class Closed(Exception):
    """The broker has closed a channel or the connection. The text is its code and reason."""


def encode(value, channel=1):
    return frame.marshal(value, channel)


def framed(kind, payload, channel=1):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def message(queue, content, channel=1, exchange="", **properties):
    method = Basic.Publish(exchange=exchange, routing_key=queue)
    frames = [method, header.ContentHeader(0, len(content), Basic.Properties(**properties))]
    frames += [body.ContentBody(content[at : at + 131_000]) for at in range(0, len(content), 131_000)]
    return b"".join(encode(each, channel) for each in frames)


class Raw:
    """A connection with channel 1 open."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.socket.makefile("rb")
        self.send(b"AMQP\x00\x00\x09\x01").next()
        self.call(Connection.StartOk({"capabilities": {"connection.blocked": True}}, response="\0guest\0guest"), 0)
        self.send(encode(Connection.TuneOk(), 0)).call(Connection.Open(), 0)
        self.call(Channel.Open())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.input.close()
        self.socket.close()

    def send(self, frames):
        self.socket.sendall(frames)
        return self

    def next(self):
        """The next method. Content is skipped."""
        while True:
            head = self.input.read(7)
            if len(head) < 7:
                raise ConnectionError("the broker hung up")
            rest = self.input.read(int.from_bytes(head[3:]) + 1)
            if head[0] == 1:
                method = frame.unmarshal(head + rest)[2]
                if isinstance(method, (Channel.Close, Connection.Close)):
                    raise Closed(f"{method.reply_code} {method.reply_text}")
                return method

    def call(self, method, channel=1):
        return self.send(encode(method, channel)).next()

    def sync(self):
        """Waits until channel 1 has dealt with all that it was sent, and skips deliveries."""
        self.send(encode(Basic.Cancel("nobody")))
        while not isinstance(self.next(), Basic.CancelOk):
            pass
