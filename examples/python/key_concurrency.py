"""No customer has more than two of the workers at once."""

import os

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("exports", exclusive=True, arguments={"x-group-header": "customer", "x-group-concurrency": 2})

for customer, export in [("ann", "a1"), ("ann", "a2"), ("ann", "a3"), ("bob", "b1")]:
    channel.basic_publish("", "exports", export, pika.BasicProperties(headers={"customer": customer}))

exports = channel.consume("exports")
started = [next(exports) for _ in range(3)]
assert [body for _, _, body in started] == [b"a1", b"a2", b"b1"]
channel.basic_ack(started[1][0].delivery_tag)
assert next(exports)[2] == b"a3"
print("a3 started once a2 was done")
connection.close()
