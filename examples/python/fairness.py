"""One tenant floods a queue, and another's job is second all the same."""

import os

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("shared", exclusive=True, arguments={"x-fair-header": "tenant"})

for tenant in ["flood"] * 1000 + ["ann"]:
    channel.basic_publish("", "shared", tenant, pika.BasicProperties(headers={"tenant": tenant}))

jobs = channel.consume("shared", auto_ack=True)
first = [next(jobs)[2].decode() for _ in range(3)]
assert first == ["flood", "ann", "flood"]
print("the first jobs are of", ", ".join(first))
connection.close()
