"""A real server on a free loopback port."""

import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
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
        sizes = [each.memory_info() for each in self.processes()]
        return {
            "resident": sum(size.rss for size in sizes),
            "anonymous": sum(size.rss - size.shared for size in sizes),
        }

    def processes(self) -> list[psutil.Process]:
        head = psutil.Process(self.pid)
        return [head, *head.children(recursive=True)]

    def proportional_bytes(self) -> int:
        return sum(each.memory_full_info().pss for each in self.processes())

    def metric(self, name: str, model: str = "") -> float:
        """The sum over its labels, or over those of one model."""
        labels = f'.*model_name="{re.escape(model)}".*' if model else ".*"
        values = re.findall(rf"^{name}{{{labels}}} (\S+)$", self.get("/metrics"), re.M)
        return sum(map(float, values))

    def arrivals(self, model: str, prompt: list[int], most: int) -> Iterator[tuple[float, float]]:
        """When each token came, and its log-probability. So even one with no text has a chunk."""
        options: dict[str, Any] = {"max_tokens": most, "temperature": 0, "logprobs": 0}
        options |= {"model": model, "prompt": prompt, "extra_body": {"ignore_eos": True}}
        with self.client() as client, client.completions.create(stream=True, **options) as chunks:
            for chunk in chunks:
                for logprob in chunk.choices[0].logprobs.token_logprobs:
                    yield time.monotonic(), logprob


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 10000), k=tokens)


def serve(model: str, flags: Sequence[str]) -> AbstractContextManager[Server]:
    return listening([str(COMMANDS / "vllm"), "serve", model, *flags])


@contextmanager
def serve_models(models: Mapping[str, Mapping[str, object]]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(models, file)
        file.flush()
        with listening([str(COMMANDS / "cpu-backend"), "serve", "--models", file.name]) as server:
            yield server


@contextmanager
def listening(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    began = time.monotonic()
    with subprocess.Popen([*command, *address], stdout=sys.stderr, env=env) as process:
        try:
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > began + START_SECONDS:
                    raise BenchmarkError("The server did not start; its log is above.")
                time.sleep(0.1)
            yield Server(port, process.pid, time.monotonic() - began)
        finally:
            process.terminate()


def _healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
