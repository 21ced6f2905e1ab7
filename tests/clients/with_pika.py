"""pika's blocking adapter: confirms, returns, properties, fair work, transactions, errors and replies."""

import datetime
import decimal
import os

import pika
from pika.exceptions import ChannelClosedByBroker, NackError, ProbableAuthenticationError, UnroutableError

URL = os.environ["AMQP_URL"]


def connect(url=URL):
    return pika.BlockingConnection(pika.URLParameters(url))


def raised(kind, action, *arguments, **options):
    try:
        action(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"{action.__name__} did not raise {kind.__name__}")


def drain(channel, queue):
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))


def confirms_tell_taken_from_refused_and_unroutable(channel):
    channel.queue_declare("tight", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    channel.basic_publish("", "tight", "taken")
    raised(NackError, channel.basic_publish, "", "tight", "refused")
    returned = raised(UnroutableError, channel.basic_publish, "", "nowhere", "back", mandatory=True)
    assert [message.body for message in returned.messages] == [b"back"]
    assert drain(channel, "tight") == [b"taken"]


def properties_and_a_large_body_arrive_unchanged(channel):
    when = datetime.datetime(2030, 1, 2, tzinfo=datetime.timezone.utc)
    headers = {"text": "é", "big": 2**40, "list": [1, {"a": None}], "price": decimal.Decimal("1.25"), "at": when}
    sent = pika.BasicProperties("text/plain", "utf-8", headers, 2, 3, "c", "r", "60000", "m", 7, "t", "guest", "a")
    body = os.urandom(1_000_000)
    channel.queue_declare("topics", durable=True)
    channel.queue_bind("topics", "amq.topic", "kern.#")
    channel.basic_publish("amq.topic", "kern.disk.full", body, sent)
    method, properties, received = next(channel.consume("topics", auto_ack=True))
    assert (method.routing_key, properties, received) == ("kern.disk.full", sent, body)


def a_worker_that_leaves_hands_its_job_to_another(channel):
    channel.queue_declare("jobs")
    for job in "abc":
        channel.basic_publish("", "jobs", job)
    with connect() as leaving:
        other = leaving.channel()
        other.basic_qos(prefetch_count=1)
        assert next(other.consume("jobs"))[2] == b"a"
        jobs = channel.consume("jobs", auto_ack=True)
        assert [next(jobs)[2], next(jobs)[2]] == [b"b", b"c"]
    method, _, body = next(jobs)
    assert (body, method.redelivered) == (b"a", True)


def only_what_is_committed_arrives(channel):
    channel.queue_declare("books")
    channel.tx_select()
    channel.basic_publish("", "books", "dropped")
    channel.tx_rollback()
    channel.basic_publish("", "books", "kept")
    assert drain(channel, "books") == []
    channel.tx_commit()
    assert drain(channel, "books") == [b"kept"]


def a_direct_reply_reaches_the_caller(channel):
    def answer(server, _, properties, body):
        server.basic_publish("", properties.reply_to, body.upper())

    replies = []
    server = channel.connection.channel()
    server.queue_declare("shout")
    server.basic_consume("shout", answer, auto_ack=True)
    channel.basic_consume("amq.rabbitmq.reply-to", lambda *reply: replies.append(reply[3]), auto_ack=True)
    channel.basic_publish("", "shout", "hello", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    while not replies:
        channel.connection.process_data_events(1)
    assert replies == [b"HELLO"]


def errors_have_the_types_and_words_that_programs_catch(channel):
    error = raised(ChannelClosedByBroker, channel.queue_declare, "missing", passive=True)
    assert (error.reply_code, error.reply_text) == (404, "NOT_FOUND - no queue 'missing' in vhost '/'")
    raised(ProbableAuthenticationError, connect, URL.replace("guest@", "wrong@"))


for check in [
    confirms_tell_taken_from_refused_and_unroutable,
    properties_and_a_large_body_arrive_unchanged,
    a_worker_that_leaves_hands_its_job_to_another,
    only_what_is_committed_arrives,
    a_direct_reply_reaches_the_caller,
    errors_have_the_types_and_words_that_programs_catch,
]:
    with connect() as connection:
        check(connection.channel())
