"""What the tests of failing servers share."""

import os
import time

import psutil


def endless_stream(client, model):
    """A stream that has begun, and is far from its end."""
    options = {"n": 64, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    stream = client.completions.create(model=model, prompt=[5], stream=True, timeout=60, **options)
    next(stream)
    return stream


def assert_all_end(processes, deadline):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while processes := list(filter(runs, processes)):
        assert time.monotonic() < deadline, f"Still running: {processes}"
        time.sleep(0.2)
    assert time.monotonic() < deadline


def shared_files():
    """Intel's OpenMP leaves one of its own whenever a process of another test is killed."""
    return {name for name in os.listdir("/dev/shm") if not name.startswith("__KMP")}


def assert_no_file_stays(before):
    """The other test process may be starting a server, whose files go once it is ready."""
    new, deadline = shared_files() - before, time.monotonic() + 120
    while new := new & shared_files():
        assert time.monotonic() < deadline, f"Left in /dev/shm: {new}"
        time.sleep(0.2)
