"""A reminder goes through an ordinary exchange, and waits in its queue until a time of day."""

import os
import time

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("reminders", exclusive=True)

at_ms = int(time.time() * 1000) + 200
channel.basic_publish("", "reminders", "reminder", pika.BasicProperties(headers={"x-deliver-at": at_ms}))

_, _, body = next(channel.consume("reminders", auto_ack=True))
assert time.time() * 1000 >= at_ms
print(f"the {body.decode()} came on time")
connection.close()
