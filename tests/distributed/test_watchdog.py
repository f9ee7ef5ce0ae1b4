"""Which processes end after a fault, in each order in which two ranks can learn of it."""

import multiprocessing
import socket
import threading

import pytest

from cpu_backend.plugin.distributed import watchdog

FORK = multiprocessing.get_context("fork")


def run_rank(link, action, belongs_to_user, acting):
    watchdog._connect, watchdog._GRACE_SECONDS = lambda _: [link], 0.2
    # Those that act pass no word on before all of them have begun.
    dog = watchdog.Watchdog(None, acting.wait if action else lambda: None, belongs_to_user)
    if action:
        getattr(dog, action)()
    for thread in threading.enumerate():
        if thread.name == "watchdog":
            thread.join()


@pytest.mark.parametrize(
    ("actions", "belongs_to_user", "statuses"),
    [
        (("fail", None), False, [1, 1]),
        (("fail", "fail"), False, [1, 1]),
        (("fail", "leave"), False, [1, 0]),
        (("leave", None), False, [0, 0]),
        (("fail", None), True, [0, 0]),
        (("fail", "fail"), True, [0, 0]),
    ],
)
def test_a_fault_ends_the_ranks_whichever_notices_it_first(actions, belongs_to_user, statuses):
    acting = FORK.Barrier(sum(map(bool, actions)))
    first, second = socket.socketpair()
    with first, second:
        ranks = [
            FORK.Process(target=run_rank, args=(link, action, belongs_to_user, acting), daemon=True)
            for link, action in zip((first, second), actions, strict=True)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
    assert [rank.exitcode for rank in ranks] == statuses
