"""A job that keeps failing waits twice as long each time, and ends in a dead-letter queue."""

import os
import time

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("failed", exclusive=True)
channel.queue_declare("emails", exclusive=True, arguments={
    "x-delayed-retry-min": 50,
    "x-delayed-retry-multiplier": 2,
    "x-delivery-limit": 3,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": "failed",
})

start = time.monotonic()
channel.basic_publish("", "emails", "welcome")
emails = channel.consume("emails")
for returns, earliest in enumerate([0, 0.05, 0.15, 0.35]):
    email, properties, _ = next(emails)
    waited = time.monotonic() - start
    assert (properties.headers or {}).get("x-delivery-count", 0) == returns and waited >= earliest
    print(f"attempt {returns + 1} fails after {waited:.2f} s")
    channel.basic_nack(email.delivery_tag)
channel.cancel()

_, properties, body = next(channel.consume("failed", auto_ack=True))
assert properties.headers["x-first-death-reason"] == "delivery_limit"
print(f"gave up on '{body.decode()}'")
connection.close()
