"""Shovels, tokens and limits go on after a cluster's leader is killed, and after one hands over.

Usage: failover.py BINARY
"""

import json
import sys
import tempfile
import warnings

import pika

from broker import Broker, cluster_status, eventually, three_nodes
from issuer import AUDIENCE, Issuer
from oauth import ADMINISTRATOR, connect, http

BATCH = 300


def fill(far, first):
    with pika.BlockingConnection(pika.URLParameters(far.url)) as connection:
        channel = connection.channel()
        channel.queue_declare("far", durable=True)
        for number in range(first, first + BATCH):
            channel.basic_publish("", "far", str(number), pika.BasicProperties(delivery_mode=2))


def main(binary):
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated")
    with tempfile.TemporaryDirectory() as folder, Broker(binary, in_memory=True) as far:
        issuer = Issuer(folder)
        token = issuer.token(scope=ADMINISTRATOR)
        flags = ["--oauth-audience", AUDIENCE, "--oauth-issuer", issuer.url, "--oauth-ca-file", issuer.ca_file]
        with three_nodes(binary, *flags) as nodes:

            def api(path, method="GET", body=None):
                status, text = http(nodes["b"], token, path, method, body)
                assert status < 300, text
                return json.loads(text or "null")

            def leader():
                eventually(lambda: all(map(cluster_status, nodes.values())), "three healthy nodes")
                return cluster_status(nodes["a"])["leader"]

            ends = {"src-uri": far.url, "src-queue": "far", "dest-uri": "amqp://", "dest-queue": "near"}
            api("parameters/shovel/%2F/pull", "PUT", {"value": ends | {"src-prefetch-count": 5}})
            api("vhost-limits/%2F/max-queues", "PUT", {"value": 1})
            name = leader()
            fill(far, 0)
            nodes[name].crash()
            successor = min(set(nodes) - {leader()})
            fill(far, BATCH)
            api("cluster/leader", "PUT", {"name": successor})
            eventually(lambda: (cluster_status(nodes["a"]) or {}).get("leader") == successor, "the handover")
            leader()

            with connect(nodes["c"], token) as connection:
                channel, arrived = connection.channel(), set()
                channel.basic_consume("near", lambda *delivery: arrived.add(int(delivery[3])), auto_ack=True)
                eventually(lambda: connection.sleep(0.05) or len(arrived) == 2 * BATCH, "every message")
            assert [shovel["state"] for shovel in api("shovels")] == ["running"]
            assert "queue limit" in http(nodes["b"], token, "queues/%2F/other", "PUT", {})[1]
            with pika.BlockingConnection(pika.URLParameters(far.url)) as connection:
                consumers = connection.channel().queue_declare("far", passive=True).method.consumer_count
            assert consumers == 1, "a former leader still runs the shovel"


main(*sys.argv[1:])
