"""A consumer that hangs is cancelled, and its job goes to another."""

import os

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
stuck, healthy = connection.channel(), connection.channel()
stuck.queue_declare("videos", exclusive=True)
stuck.basic_publish("", "videos", "encode 42.mp4")

held = stuck.consume("videos", arguments={"x-consumer-timeout": 200})
late, _, _ = next(held)

job, _, body = next(healthy.consume("videos"))
assert body == b"encode 42.mp4" and job.redelivered
healthy.basic_ack(job.delivery_tag)
print("the job went to the other consumer")

assert list(held) == []  # The broker's cancel ends the generator.
stuck.basic_ack(late.delivery_tag)
assert stuck.queue_declare("videos", passive=True).method.consumer_count == 1
print("the late ack did nothing, and its channel is still open")
connection.close()
