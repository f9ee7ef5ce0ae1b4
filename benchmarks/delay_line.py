"""Joins two tun devices, and holds each packet for a time. Many kernels are built without netem."""

import os
import select
import sys
import time
from collections import deque

MTU = 65_000
"""Few, large packets, since this program shares the cores with what is being timed."""


def _carry(seconds: float, a: int, b: int) -> None:
    other_end = {a: b, b: a}
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for end in select.select([a, b], [], [], patience)[0]:
            in_flight.append((time.monotonic() + seconds, other_end[end], os.read(end, MTU)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*in_flight.popleft()[1:])


if __name__ == "__main__":
    _carry(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
