"""Each account's messages go out one at a time and in order, while other accounts carry on."""

import os

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("ledger", exclusive=True, arguments={"x-group-header": "account"})
for account, step in [(1, "open 1"), (1, "pay into 1"), (2, "open 2")]:
    channel.basic_publish("", "ledger", step, pika.BasicProperties(headers={"account": account}))

deliveries = channel.consume("ledger")
first, _, body = next(deliveries)
assert body == b"open 1"
assert next(deliveries)[2] == b"open 2"
print("account 2 overtakes the payment, which waits behind its key")

channel.basic_ack(first.delivery_tag)
assert next(deliveries)[2] == b"pay into 1"
print("and goes out once the first is acked")
connection.close()
