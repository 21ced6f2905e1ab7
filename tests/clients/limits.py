"""Runs the checks of docs/limits.md, each on a broker of its own that has little memory.

Beside what a check asserts itself, the broker must stay under 1.5 times its `memory_limit`, and after a kill its folder
must open under the same cap.
Usage: limits.py BINARY [--full] [NAME...]      Without either, a quick selection runs.
"""

import resource
import sys
import time
import traceback

import loads  # noqa: F401
import pauses  # noqa: F401
import refusals  # noqa: F401
from broker import Broker
from capped import CHECKS, MIB, Bystander


def run(check, binary):
    """Returns the most memory that the broker took beyond an idle one's and what the check is allowed."""
    caps = {resource.RLIMIT_DATA: check.memory_bytes}
    caps |= {resource.RLIMIT_NOFILE: check.descriptors} if check.descriptors else {}
    with Broker(binary, check.in_memory, caps) as broker:
        with Bystander(broker) as bystander:
            bystander.works()
            idle_bytes = broker.peak_bytes()
            check.run(broker, bystander)
        if not check.in_memory:
            broker.crash()
            with Bystander(broker) as bystander:
                bystander.works()
        return max(0, broker.peak_bytes() - idle_bytes - check.allowed_bytes)


def main(binary, *wanted):
    failed = []
    for check in CHECKS:
        name, start = check.run.__name__, time.monotonic()
        if not ("--full" in wanted or any(part in name for part in wanted) if wanted else check.quick):
            continue
        try:
            taken, limit_bytes = run(check, binary), check.memory_bytes * 2 // 5
            print(f"{name:56}{taken // MIB:4} MiB{taken / limit_bytes:6.2f} x{time.monotonic() - start:6.1f} s", flush=True)
            assert taken <= 1.5 * limit_bytes, "that is over 1.5 times the memory limit"
        except Exception:
            print(f"{name} FAILED", traceback.format_exc(), sep="\n", flush=True)
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
