"""Runs each program against a new broker, and says which failed. Start it through `run`.

A program finds the broker in AMQP_URL and HTTP_URL, and passes if it exits with 0. When it prints
RESTART, the broker is stopped and started again on the same ports and data.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from broker import PATIENCE, Broker

HERE = Path(__file__).parent
RESTART = "restart the broker\n"
JARS = [f"/usr/share/java/{name}.jar" for name in ["amqp-client", "slf4j-api", "slf4j-nop"]]


def programs(binary):
    for name in ["pika", "aio_pika", "celery"]:
        yield name, [sys.executable, HERE / f"with_{name}.py"]
    yield "amqplib", ["node", HERE / "with_amqplib.cjs"]
    yield "java", ["java", "-XX:TieredStopAtLevel=1", "-cp", ":".join(JARS), HERE / "WithJava.java"]
    for example in sorted((HERE.parent.parent / "examples/python").glob("*.py")):
        yield f"examples/{example.stem}", [sys.executable, example]
    yield "cluster", [sys.executable, HERE / "in_a_cluster.py", binary]
    yield "failover", [sys.executable, HERE / "failover.py", binary]
    yield "oauth", [sys.executable, HERE / "oauth.py", binary]
    yield "limits", [sys.executable, HERE / "limits.py", binary]


def run(command, broker):
    """Returns the exit status and the output. Nothing that the program started outlives it."""
    env = {**os.environ, "AMQP_URL": broker.url, "HTTP_URL": f"http://127.0.0.1:{broker.http_port}"}
    program = subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    )

    def kill():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)

    watchdog = threading.Timer(4 * PATIENCE, kill)
    watchdog.start()
    lines = []
    try:
        for line in program.stdout:
            lines.append(line)
            if line == RESTART:
                assert broker.stop(signal.SIGTERM) == 0, "the broker did not stop cleanly"
                broker.start()
        return program.wait(), "".join(lines)
    finally:
        watchdog.cancel()
        kill()


def main(binary, *wanted):
    if wanted[:2] == ("limits", "--full"):
        os.execv(sys.executable, [sys.executable, HERE / "limits.py", binary, "--full"])
    chosen = [each for each in programs(binary) if not wanted or any(part in each[0] for part in wanted)]
    if not chosen:
        sys.exit("no such program; there are " + ", ".join(name for name, _ in programs(binary)))
    if "java" in dict(chosen) and not all(map(os.path.exists, JARS)):
        sys.exit("the Java client is missing: apt-get install librabbitmq-client-java")
    failed = []
    for name, command in chosen:
        start = time.monotonic()
        with Broker(binary) as broker:
            status, output = run(command, broker)
        print(f"{name:28}{'FAILED' if status else 'ok':8}{time.monotonic() - start:5.1f} s", flush=True)
        if status:
            failed.append(name)
            print(f"{output}It ended with status {status}.", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main(*sys.argv[1:])
