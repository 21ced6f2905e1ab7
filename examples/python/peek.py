"""Reads a page of a queue over HTTP, and leaves the queue as it was."""

import base64
import json
import os
import urllib.request

import pika

url = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.queue_declare("parcels")
channel.confirm_delivery()
for number in range(5):
    channel.basic_publish("", "parcels", f"parcel {number}")

request = urllib.request.Request(
    os.environ.get("HTTP_URL", "http://127.0.0.1:15672") + "/api/queues/%2F/parcels/peek",
    json.dumps({"offset": 1, "count": 2}).encode(),
    {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode(), "Content-Type": "application/json"},
)
page = [message["payload"] for message in json.load(urllib.request.urlopen(request))]
assert page == ["parcel 1", "parcel 2"]
print(f"the page holds {page}")

for number in range(5):
    parcel, _, body = channel.basic_get("parcels", auto_ack=True)
    assert body.decode() == f"parcel {number}" and not parcel.redelivered
print("all five were still there, in order and unmarked")
channel.queue_delete("parcels")
connection.close()
