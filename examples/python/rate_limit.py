"""A partner allows 50 calls a second, however many workers there are."""

import os
import time

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("calls", exclusive=True, arguments={"x-max-delivery-rate": 50, "x-max-delivery-burst": 2})

start = time.monotonic()
for _ in range(6):
    channel.basic_publish("", "calls", "call")

calls = channel.consume("calls", auto_ack=True)
for _ in range(6):
    next(calls)
    print(f"a call after {time.monotonic() - start:.3f} s")
assert time.monotonic() - start >= 0.079, "two go at once, and then one every 20 ms"
connection.close()
