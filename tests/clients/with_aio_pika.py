"""aio-pika: many confirms in flight, its RPC pattern, dead letters, and a robust connection over a restart."""

import asyncio
import os

import aio_pika
from aio_pika import DeliveryMode, Message
from aio_pika.patterns import JsonRPC


async def confirms_in_flight_keep_their_order(channel):
    queue = await channel.declare_queue("numbers", durable=True)
    await channel.set_qos(prefetch_count=20)
    messages = [Message(b"%d" % number, delivery_mode=DeliveryMode.PERSISTENT) for number in range(500)]
    await asyncio.gather(*(channel.default_exchange.publish(message, "numbers") for message in messages))
    async with queue.iterator() as deliveries:
        for message in messages:
            async with (await anext(deliveries)).process() as delivery:
                assert delivery.body == message.body


async def a_remote_call_returns_its_result(channel):
    async def multiply(*, x, y):
        return x * y

    rpc = await JsonRPC.create(channel)
    await rpc.register("multiply", multiply, auto_delete=True)
    assert await rpc.call("multiply", {"x": 6, "y": 7}) == 42
    await rpc.close()


async def an_expired_message_is_dead_lettered(channel):
    dead = await channel.declare_queue(exclusive=True)
    await dead.bind("amq.fanout")
    await channel.declare_queue("brief", arguments={"x-dead-letter-exchange": "amq.fanout"})
    await channel.default_exchange.publish(Message(b"stale", expiration=0.05), "brief")
    async with dead.iterator(no_ack=True) as letters:
        [death] = (await anext(letters)).headers["x-death"]
    assert (death["queue"], death["reason"], death["count"]) == ("brief", "expired", 1)


async def a_consumer_resumes_after_a_restart(connection):
    channel, received = await connection.channel(), asyncio.Queue()
    queue = await channel.declare_queue("lasting", durable=True)
    await channel.default_exchange.publish(Message(b"held", delivery_mode=DeliveryMode.PERSISTENT), "lasting")
    await queue.consume(received.put)
    assert not (await received.get()).redelivered
    print("restart the broker", flush=True)
    again = await received.get()
    assert (again.body, again.redelivered) == (b"held", True)


async def main():
    async with await aio_pika.connect_robust(os.environ["AMQP_URL"], reconnect_interval=0.2) as connection:
        for check in [
            confirms_in_flight_keep_their_order,
            a_remote_call_returns_its_result,
            an_expired_message_is_dead_lettered,
        ]:
            async with connection.channel() as channel:
                await check(channel)
        await a_consumer_resumes_after_a_restart(connection)


asyncio.run(main())
