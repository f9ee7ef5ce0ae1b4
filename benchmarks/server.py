"""A real `vllm serve` on a free loopback port."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

import openai
import psutil

from benchmarks.machine import COMMANDS
from benchmarks.workspace import BenchmarkError

START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    start_seconds: float

    def post(self, path: str, body: object) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=START_SECONDS)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise BenchmarkError(f"{path} failed with {response.status}: {response.read()!r}")
            return json.load(response)

    def get(self, path: str) -> str:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=START_SECONDS)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def client(self) -> openai.OpenAI:
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key="unused", http_client=direct, max_retries=0)

    def memory(self) -> dict[str, int]:
        """Bytes. Linux may drop mapped file pages, which would hide a leak in `resident` alone."""
        head = psutil.Process(self.pid)
        sizes = [each.memory_info() for each in (head, *head.children(recursive=True))]
        return {
            "resident": sum(size.rss for size in sizes),
            "anonymous": sum(size.rss - size.shared for size in sizes),
        }


@contextmanager
def serve(model: str, flags: Sequence[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    command = [str(COMMANDS / "vllm"), "serve", model, *flags, *address]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > began + START_SECONDS:
                    raise BenchmarkError("vllm serve did not start; its log is above.")
                time.sleep(0.1)
            yield Server(port, process.pid, time.monotonic() - began)
        finally:
            process.terminate()


def _healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
