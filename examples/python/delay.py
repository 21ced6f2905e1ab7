"""Messages wait in an exchange, and come out in order of deadline."""

import os
import time

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.exchange_declare("later", "x-delayed-message", auto_delete=True, arguments={"x-delayed-type": "direct"})
channel.queue_declare("reminders", exclusive=True)
channel.queue_bind("reminders", "later", "reminder")

start = time.monotonic()
for body, delay_ms in [("first", 200), ("third", 1000), ("second", 600)]:
    channel.basic_publish("later", "reminder", body, pika.BasicProperties(headers={"x-delay": delay_ms}))

deliveries = channel.consume("reminders", auto_ack=True)
for expected, delay in [(b"first", 0.2), (b"second", 0.6), (b"third", 1.0)]:
    _, _, body = next(deliveries)
    waited = time.monotonic() - start
    assert body == expected and waited >= delay
    print(f"{body.decode()} came after {waited:.2f} s")
connection.close()
