"""Publishes KV events on loopback, unless the user has named an endpoint."""

from vllm.config import KVEventsConfig

LOOPBACK = "tcp://lo:"
"""ZeroMQ binds to an interface by its name. vLLM would connect to 127.0.0.1, and not listen."""


def default_to_loopback(events: KVEventsConfig | None) -> None:
    # Only identity tells vLLM's default from the same text that a user has given.
    if events is not None and events.endpoint is type(events).endpoint:
        events.endpoint = events.endpoint.replace("tcp://*:", LOOPBACK)
