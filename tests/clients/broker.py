"""A broker of its own for each program, on loopback."""

import contextlib
import json
import os
import resource
import secrets
import signal
import socket
import subprocess
import tempfile
import time

# How long anything may take before it counts as failed. Nothing waits this long when it passes.
PATIENCE = 60


def eventually(holds, what):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


class Broker:
    """Runs inside a `with` block, and must stop cleanly at its end. `caps` maps RLIMIT_* to a value."""

    def __init__(self, binary, in_memory=False, caps=None):
        self.folder = tempfile.TemporaryDirectory(prefix="leveret-clients-")
        self.log = os.path.join(self.folder.name, "log")
        self.port, self.http_port = free_ports()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        self.caps = caps or {}
        self.earlier_peak_bytes = 0
        self.command = [
            binary, "serve", "--threads", "2",
            "--listen", f"127.0.0.1:{self.port}", "--http", f"127.0.0.1:{self.http_port}",
            *(["--in-memory"] if in_memory else ["--data-dir", os.path.join(self.folder.name, "data")]),
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, failure, *_):
        with self.folder:
            status = self.stop(signal.SIGTERM)
            with open(self.log) as log:
                text = log.read()
        is_clean = status == 0 and "panicked" not in text
        if failure or not is_clean:
            print("The end of the broker's log:", text[-3000:], sep="\n")
        assert is_clean, f"the broker panicked or ended with status {status}"

    def start(self):
        def cap():
            for kind, value in self.caps.items():
                resource.setrlimit(kind, (value, value))

        with open(self.log, "a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, preexec_fn=cap)
        eventually(self.is_listening, "the broker to listen")

    def is_listening(self):
        assert self.process.poll() is None, f"the broker ended with status {self.process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def peak_bytes(self):
        """The most memory that was resident in any run so far."""
        return max(self.earlier_peak_bytes, self.status_bytes("VmHWM"))

    def status_bytes(self, name):
        """A size from /proc/PID/status, or 0 once the process has ended."""
        with open(f"/proc/{self.process.pid}/status") as status:
            return sum(int(line.split()[1]) << 10 for line in status if line.startswith(name))

    def crash(self):
        """Kills the broker, and starts it again."""
        assert self.stop(signal.SIGKILL) == -signal.SIGKILL, "the broker had ended already"
        self.start()

    def stop(self, how):
        if self.process.poll() is None:
            self.earlier_peak_bytes = self.peak_bytes()
        self.process.send_signal(how)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()


def cluster_status(node):
    """None unless every node is healthy."""
    url = f"http://guest:guest@127.0.0.1:{node.http_port}"
    ran = subprocess.run([node.command[0], "cluster", "status", "--json", "--url", url], capture_output=True)
    return None if ran.returncode else json.loads(ran.stdout)


@contextlib.contextmanager
def three_nodes(binary, *flags):
    """A new cluster, as a broker for each of the names a, b and c."""
    os.environ["LEVERET_CLUSTER_SECRET"] = secrets.token_hex(32)
    nodes = {name: Broker(binary) for name in "abc"}
    peers = ",".join(f"{name}=127.0.0.1:{free_ports()[0]}" for name in nodes)
    with contextlib.ExitStack() as stack:
        for name, node in nodes.items():
            node.command += ["--node", name, "--peers", peers, *flags]
            stack.enter_context(node)
        eventually(lambda: cluster_status(nodes["a"]), "the cluster to form")
        yield nodes
