"""Servers find each other by their locks, here on a folder of the test's own."""

import subprocess
import sys
import time
from contextlib import closing, contextmanager

from cpu_backend.host.neighbours import Neighbours

OTHER = """
import pathlib, sys
from cpu_backend.host.neighbours import Neighbours
own = Neighbours(0, pathlib.Path(sys.argv[1]))
for line in sys.stdin:
    print(getattr(own, line.strip())(), flush=True)
"""


@contextmanager
def other_server(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OTHER, folder], **pipes) as process:

        def call(method):
            print(method, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield call


def test_busy_servers_take_different_places_and_idle_or_dead_ones_none(tmp_path):
    (tmp_path / "cpu0").mkdir()
    with closing(Neighbours(0, tmp_path)) as own:
        assert own.begin_work() == (0, 1)
        with other_server(tmp_path) as second, other_server(tmp_path) as third:
            second("begin_work")
            turns = {third("begin_work"), second("begin_work"), str(own.begin_work())}
            assert turns == {"(0, 3)", "(1, 3)", "(2, 3)"}
            second("end_work")
            time.sleep(0.3)
            assert (own.count(), own.begin_work()[1]) == (2, 2)
        assert (own.count(), own.begin_work()) == (0, (0, 1))
