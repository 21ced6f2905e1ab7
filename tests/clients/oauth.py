"""Logs in with OAuth 2 tokens, good and bad, over AMQP and HTTP. Usage: oauth.py BINARY"""

import base64
import contextlib
import json
import pathlib
import sys
import tempfile
import time
import urllib.error
import urllib.request
import warnings

import pika

from broker import PATIENCE, Broker
from issuer import AUDIENCE, EVERYTHING, Issuer, Key

ADMINISTRATOR = f"{EVERYTHING} mq.tag:administrator"


def connect(broker, token, user=""):
    login = pika.PlainCredentials(user, token)
    return pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", broker.port, "/", login))


def logs_in(broker, token, user=""):
    try:
        connect(broker, token, user).close()
    except (pika.exceptions.ProbableAuthenticationError, pika.exceptions.ProbableAccessDeniedError):
        return False
    return True


def http(broker, token, path, method="GET", body=None, scheme="Bearer"):
    """The status and the text of the answer."""
    headers = {"Authorization": f"{scheme} {token}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{broker.http_port}/api/{path}", data, headers, method=method)
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.read().decode()


def may(broker, token, act):
    """Whether the broker lets `act` be done on a channel."""
    with connect(broker, token) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        try:
            act(channel)
        except pika.exceptions.ChannelClosedByBroker as closed:
            assert closed.reply_code == 403, closed
            return False
    return True


def close_of(act):
    try:
        act()
    except pika.exceptions.ConnectionClosedByBroker as closed:
        return closed.reply_code, closed.reply_text
    raise AssertionError("the connection stayed open")


def bad_tokens(issuer):
    """Each with the reason that it is refused for."""
    public_as_secret = Key("first", "HS256")
    public_as_secret.private = issuer.keys[0].pem()
    head, _, signature = issuer.token().split(".")
    return {
        "a wrong key": (issuer.token(Key("first")), "not signed by a key of the issuer"),
        "an unknown key": (issuer.token(Key("other")), "not signed by a key of the issuer"),
        "the public key as a secret": (issuer.token(public_as_secret), "not signed by a key of the issuer"),
        "other claims": (f"{head}.{issuer.token(sub='bo').split('.')[1]}.{signature}", "not signed by a key"),
        "alg none": (issuer.token(header={"alg": "none"}), "is not signed"),
        "a wrong issuer": (issuer.token(iss="https://other.example"), "from another issuer"),
        "no issuer": (issuer.token(iss=None), "no usable 'iss'"),
        "a wrong audience": (issuer.token(aud=["mq2", "web"]), "not for the audience 'mq'"),
        "no audience": (issuer.token(aud=None), "no usable 'aud'"),
        "expired": (issuer.token(seconds=-2), "has expired"),
        "no expiry": (issuer.token(exp=None), "no usable 'exp'"),
        "an expiry in words": (issuer.token(exp="never"), "no usable 'exp'"),
        "not valid yet": (issuer.token(nbf=int(time.time()) + 300), "not valid yet"),
        "no user": (issuer.token(sub=None), "names no user"),
    }


def a_bad_token_is_refused_with_its_reason(broker, issuer):
    assert logs_in(broker, issuer.token(aud=["web", "mq"], padding="x" * 20_000))
    assert logs_in(broker, "guest", "guest")
    for name, (token, reason) in bad_tokens(issuer).items():
        status, text = http(broker, token, "whoami")
        assert status == 401 and reason in text, (name, text)
        # A token that no key has signed waits for a fetch of the keys.
        assert "by a key" in reason or not logs_in(broker, token), name
    assert not logs_in(broker, issuer.token(Key("first")))


def scopes_give_rights(broker, issuer):
    declare = lambda name: lambda channel: channel.queue_declare(name, durable=True)
    publish = lambda exchange, key: lambda channel: channel.basic_publish(exchange, key, b"")
    bind = lambda key: lambda channel: channel.queue_bind("ann-1", "amq.topic", key)
    for scope, allowed, refused in [
        ("mq.configure:%2F/ann-*", declare("ann-1"), declare("bo-1")),
        ("mq.configure:*/{sub}-*", declare("ann-1"), declare("bo-1")),
        (["mq.write:*/amq.direct", "other.write:*/*"], publish("amq.direct", "a"), publish("amq.fanout", "a")),
        ("mq.write:*/*", publish("amq.direct", "a"), publish("amq.topic", "a")),
        ("mq.write:*/amq.topic/news.*", publish("amq.topic", "news.a"), publish("amq.topic", "pay.a")),
        ("mq.write:*/* mq.read:*/amq.topic/news.*", bind("news.#"), bind("#")),
    ]:
        token = issuer.token(scope=scope)
        assert may(broker, token, allowed) and not may(broker, token, refused), scope
    assert not logs_in(broker, issuer.token(scope="mq.read:shop/*"))


def tags_open_the_api(broker, issuer):
    token = issuer.token(scope="mq.tag:management mq.read:*/*")
    basic = base64.b64encode(f"anybody:{token}".encode()).decode()
    assert json.loads(http(broker, token, "whoami")[1])["name"] == "ann"
    assert http(broker, basic, "queues/%2F", scheme="Basic")[0] == 200
    assert [http(broker, it, "users")[0] for it in (token, issuer.token(scope=ADMINISTRATOR))] == [401, 200]
    assert http(broker, issuer.token(), "overview")[0] == 401


def a_token_is_not_the_stored_user_of_its_name(broker, issuer):
    token = issuer.token(sub="guest", scope="mq.tag:policymaker mq.read:*/a mq.write:*/*")
    assert http(broker, token, "users")[0] == 401
    assert not may(broker, token, lambda channel: channel.queue_declare("a"))
    shovel = {"src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://", "dest-queue": "b"}
    status, text = http(broker, token, "parameters/shovel/%2F/mine", "PUT", {"value": shovel})
    assert status == 401 and "outlasts a token" in text, text


def expiry_ends_access_unless_the_token_is_renewed(broker, issuer):
    short = issuer.token(seconds=3, scope=ADMINISTRATOR)
    renewed, idle = connect(broker, short), connect(broker, short)
    basic = base64.b64encode(f":{short}".encode()).decode()
    session = json.loads(http(broker, basic, "session", "POST", scheme="Basic")[1])["token"]
    assert http(broker, session, "users")[0] == 200
    renewed.update_secret(issuer.token(), "it is about to expire")
    assert close_of(lambda: idle.sleep(PATIENCE)) == (320, "CONNECTION_FORCED - the token of user 'ann' has expired")
    assert [http(broker, it, "users")[0] for it in (short, session)] == [401, 401]
    renewed.channel().queue_declare("ann-1", durable=True)
    renewed.close()


def a_renewal_brings_its_own_rights_and_must_be_genuine(broker, issuer):
    with connect(broker, issuer.token()) as connection:
        channel, cancelled = connection.channel(), []
        channel.add_on_cancel_callback(cancelled.append)
        channel.basic_consume("ann-1", print)
        connection.update_secret(issuer.token(scope="mq.write:*/*"), "fewer rights")
        channel.basic_qos()
        connection.process_data_events()
        assert cancelled
    for token in [issuer.token(sub="bo"), issuer.token(aud="web"), "no token"]:
        connection = connect(broker, issuer.token())
        assert close_of(lambda: connection.update_secret(token, "a bad one"))[0] == 530


def keys_rotate_and_outlast_the_issuer(broker, issuer):
    old, fetches = issuer.token(), issuer.fetches
    assert logs_in(broker, old) and issuer.fetches == fetches
    issuer.keys = [Key("second", "ES256")]
    assert logs_in(broker, issuer.token()) and not logs_in(broker, old)
    issuer.is_down = True
    issuer.keys.append(Key("third"))
    assert logs_in(broker, issuer.token())
    assert "keys cannot be fetched" in http(broker, issuer.token(issuer.keys[1]), "whoami")[1]
    issuer.is_down = False
    assert logs_in(broker, issuer.token(issuer.keys[1]))
    issuer.stop()
    assert not logs_in(broker, issuer.token(Key("fourth"))) and logs_in(broker, issuer.token())


@contextlib.contextmanager
def serving(binary, *flags):
    broker = Broker(binary, in_memory=True)
    broker.command += ["--oauth-audience", AUDIENCE, *map(str, flags)]
    with broker:
        yield broker
        assert ".ey" not in pathlib.Path(broker.log).read_text(), "a token is in the log"


def every_algorithm_works_from_a_file(binary, issuer, folder):
    algorithms = [family + bits for family in ("RS", "PS", "HS") for bits in ("256", "384", "512")]
    keys = [Key(algorithm, algorithm) for algorithm in [*algorithms, "ES256", "ES384", "EdDSA"]]
    public = [key for key in keys if key.jwk["kty"] != "oct"]
    file = pathlib.Path(folder, "keys")
    for text, usable in [
        (json.dumps({"keys": [key.jwk for key in keys]}).encode(), keys),
        (b"".join(key.pem() for key in public), public),
    ]:
        file.write_bytes(text)
        with serving(binary, "--oauth-key-file", file) as broker:
            for key in usable:
                assert logs_in(broker, issuer.token(key)), key.name
                assert not logs_in(broker, issuer.token(Key(key.name + "x", key.algorithm), {"kid": key.name}))


def main(binary):
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated")
    with tempfile.TemporaryDirectory() as folder:
        issuer = Issuer(folder)
        every_algorithm_works_from_a_file(binary, issuer, folder)
        with serving(binary, "--oauth-jwks-url", f"{issuer.url}/keys") as broker:
            assert not logs_in(broker, issuer.token()), "an issuer with an unknown certificate was believed"
        with serving(binary, "--oauth-issuer", issuer.url, "--oauth-ca-file", issuer.ca_file) as broker:
            a_bad_token_is_refused_with_its_reason(broker, issuer)
            scopes_give_rights(broker, issuer)
            tags_open_the_api(broker, issuer)
            a_token_is_not_the_stored_user_of_its_name(broker, issuer)
            expiry_ends_access_unless_the_token_is_renewed(broker, issuer)
            a_renewal_brings_its_own_rights_and_must_be_genuine(broker, issuer)
            keys_rotate_and_outlast_the_issuer(broker, issuer)


if __name__ == "__main__":
    main(*sys.argv[1:])
