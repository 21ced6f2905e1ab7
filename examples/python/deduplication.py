"""A publisher that sends an invoice again does not get it paid twice."""

import os

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("invoices", exclusive=True, arguments={"x-message-deduplication": True, "x-cache-ttl": 60_000})
channel.confirm_delivery()


def send(number):
    channel.basic_publish("", "invoices", number, pika.BasicProperties(headers={"x-deduplication-header": number}))


def take():
    return channel.basic_get("invoices", auto_ack=True)[2]


for number in ["A-1", "A-1", "A-2"]:
    send(number)
assert [take(), take(), take()] == [b"A-1", b"A-2", None]
print("a twin of a waiting message is confirmed and dropped")

send("A-1")
assert take() is None
print("and its key is remembered for a minute after it has gone")
connection.close()
