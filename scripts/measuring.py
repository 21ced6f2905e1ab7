"""What scripts/figures and scripts/compare share: starting a broker, loading it, and printing tables. For Linux."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT: Path = Path(__file__).resolve().parent.parent
PROCESSORS: list[int] = sorted(os.sched_getaffinity(0))
# A broker runs on the first processor, and the load on the last.
FIRST: str = str(PROCESSORS[0])
LAST: str = str(PROCESSORS[-1])
RATES: list[str] = ["stream", "work", "fair", "fanout", "topic", "crowd", "durable", "large"]
TIMES: list[str] = ["pingpong", "latency"]
PATIENCE_S: int = 30
# The settings of the user's own broker must not reach the ones that are measured.
ENVIRONMENT: dict[str, str] = {name: value for name, value in os.environ.items() if not name.startswith("LEVERET_")}
# The figures of one run, under their names in JSON.
Run = dict[str, float]


@dataclass
class Broker:
    # The flags that aim `leveret perf` at it.
    flags: list[str]
    # A temporary folder on its disk.
    folder: str


def prepare() -> None:
    """Has a request to end unwind the script, so that it stops what it has started."""
    for number in [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    (ROOT / "target").mkdir(exist_ok=True)
    if FIRST == LAST:
        print("warning: there is one processor, so the broker and the load share it", file=sys.stderr)


@contextmanager
def started(command: Sequence[str | Path], **how: object) -> Iterator[subprocess.Popen]:
    """Runs a command in a process group of its own, which ends with the block."""
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=ENVIRONMENT, start_new_session=True, **how)
    except OSError as cause:
        sys.exit(f"cannot run {command[0]}: {cause.strerror}")
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            try:
                process.wait(PATIENCE_S)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def output(*command: str | Path, folder: Path | None = None) -> str:
    """Runs a command to its end, and ends the script if it fails."""
    with started(command, stdout=subprocess.PIPE, text=True, cwd=folder) as process:
        text: str = process.communicate()[0]
    if process.returncode != 0:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return text.strip()


@contextmanager
def broker(binary: Path, *flags: str, processors: str = FIRST, pem: Path | None = None) -> Iterator[Broker]:
    """A new Leveret on loopback. It speaks TLS if `pem` names a certificate with its key."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    address: str = f"{host}:{port}"
    listen: list[str] = ["--listen", "off", "--amqps", address, "--tls-cert", str(pem)] if pem else ["--listen", address]
    url: str = f"amqps://{address}?verify=verify_none" if pem else f"amqp://{address}"
    # Under `target`, as the system's temporary folder is often in memory.
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder, open(f"{folder}/log", "w") as log:
        serve: list[str | Path] = [binary, "serve", *listen, "--http", "127.0.0.1:0", "--data-dir", f"{folder}/data"]
        with started(["taskset", "-c", processors, *serve, *flags], stdout=log, stderr=log) as process:
            deadline: float = time.monotonic() + PATIENCE_S
            while not is_listening(host, port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{binary} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.01)
            yield Broker(["--url", url, "--pid", str(process.pid)], folder)


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def perf(binary: Path, workload: str, seconds: float, *flags: str, warmup: float | None = None) -> list[Run]:
    """The broker's run, and then the floor's if there is one. The warm-up is a fifth of `seconds` unless given."""
    timing: list[str] = ["--seconds", str(seconds), "--warmup", str(seconds / 5 if warmup is None else warmup)]
    return runs(output("taskset", "-c", LAST, binary, "perf", workload, "--json", *timing, *flags))


def runs(json_lines: str) -> list[Run]:
    lines: Iterator[dict[str, float | str]] = map(json.loads, json_lines.splitlines())
    return [{name: value for name, value in line.items() if isinstance(value, int | float)} for line in lines]


def positive(text: str) -> int:
    """The type of a flag that counts."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def rounded(figure: float | None, digits: int = 3) -> str:
    return f"{float(f'{figure:.{digits}g}'):,.10g}" if figure else ""


def print_heading(*cells: str) -> None:
    """Begins a table in Markdown, whose first column has labels and whose others have figures."""
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def print_row(*cells: str) -> None:
    print("|" + "|".join(f" {cell} " if cell else " " for cell in cells) + "|", flush=True)
