"""A slow reader gets only the newest price of each stock."""

import os

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("prices", exclusive=True, arguments={"x-latest-header": "stock"})

for stock, price in [("tea", 10), ("milk", 3), ("tea", 11), ("tea", 12)]:
    channel.basic_publish("", "prices", f"{stock} {price}", pika.BasicProperties(headers={"stock": stock}))

prices = channel.consume("prices", auto_ack=True)
latest = [next(prices)[2].decode() for _ in range(2)]
assert latest == ["tea 12", "milk 3"]
print(*latest, sep="\n")
connection.close()
