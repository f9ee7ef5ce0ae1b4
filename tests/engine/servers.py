"""Real servers and scripts in processes of their own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.engine.hub import download

COMMANDS = Path(sys.executable).parent
_START_SECONDS = 600
# Taken before any engine runs inside the test process, where it changes both.
_ENVIRON = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
_CPUS = os.sched_getaffinity(0)


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path

    @property
    def pid(self) -> int:
        return self.process.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def client(self):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", http_client=direct, max_retries=0
        )


@contextlib.contextmanager
def server(
    model: str, *flags: str, env: Mapping[str, str] | None = None, launcher: Sequence[str] = ()
) -> Iterator[Server]:
    """`vllm serve` on a free loopback port, run through `launcher` if given, once it is healthy."""
    download(model)
    command = [*launcher, COMMANDS / "vllm", "serve", model, "--host", "127.0.0.1", *flags]
    with listening(command, env) as running:
        yield running


@contextlib.contextmanager
def listening(command: Sequence[str | Path], env: Mapping[str, str] | None) -> Iterator[Server]:
    port = _free_port()
    with process([*command, "--port", str(port)], env) as (child, log_path):
        running = Server(f"http://127.0.0.1:{port}", child, log_path)
        deadline = time.monotonic() + _START_SECONDS
        while not _healthy(running.url):
            assert child.poll() is None, f"The server exited:\n{running.log()}"
            assert time.monotonic() < deadline, f"The server did not start:\n{running.log()}"
            time.sleep(0.5)
        yield running


def wait_for(text: str, child: subprocess.Popen[bytes], log: Path, times: int = 1) -> None:
    """Until the program has logged the text."""
    deadline = time.monotonic() + _START_SECONDS
    while (output := log.read_text(errors="replace")).count(text) < times:
        assert child.poll() is None and time.monotonic() < deadline, output
        time.sleep(0.2)


def run_script(path: Path, env: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Exit status and output of a Python script. Fails the test if the script hangs."""
    with process([sys.executable, str(path)], env) as (child, log_path):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_START_SECONDS)
        output = log_path.read_text(errors="replace")
        assert child.returncode is not None, f"The script hangs:\n{output}"
        return child.returncode, output


@contextlib.contextmanager
def process(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """A program and its log. Afterwards it is ended, with all that it has started."""
    offline = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    store = {name: os.environ[name] for name in ("CPU_BACKEND_CACHE_DIR", "CPU_BACKEND_CACHE_SIZE")}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        own_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, _CPUS)
        try:
            child = subprocess.Popen(
                command,
                env={**_ENVIRON, **offline, **store, **(env or {})},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        finally:
            os.sched_setaffinity(0, own_cpus)
        try:
            yield child, Path(log.name)
        finally:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
