"""What the tests of failing servers share."""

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
