"""What listens, in a network namespace whose host name resolves to a real interface."""

import contextlib
import ipaddress
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import network
from tests.engine.servers import process, wait_for

pytestmark = pytest.mark.full

PROGRAMS, SCRIPTS = Path(sys.executable).parent, Path(__file__).parents[2] / "scripts"
SERVE = [PROGRAMS / "vllm", "serve"]
# Both ends of the link stay inside. A host name that is an address resolves to itself.
ISOLATE = """
ip link add eth0 type veth peer name eth1 && ip address add 10.77.0.1/24 dev eth0 &&
for link in lo eth0 eth1; do ip link set $link up; done && hostname 10.77.0.1 &&
exec env -u VLLM_HOST_IP -u GLOO_SOCKET_IFNAME "$@"
"""
ASK = """
import openai
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
client.completions.create(model=client.models.list().data[0].id, prompt=[5], max_tokens=2)
"""
LISTENING = "0A"


def listeners(pid):
    """Of the whole namespace, as addresses and ports."""
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == LISTENING:
                digits, port = local.split(":")
                words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
                address = ipaddress.ip_address(
                    b"".join(w.to_bytes(4, sys.byteorder) for w in words)
                )
                yield getattr(address, "ipv4_mapped", None) or address, int(port, 16)


@contextlib.contextmanager
def watched(command):
    """Runs the command in the namespace. Afterwards, only loopback may have been listened on."""
    if reason := network.obstacle():
        pytest.skip(reason)
    seen, outside = set(), os.readlink("/proc/self/ns/net")

    def watch(pid):
        with contextlib.suppress(OSError):  # The process has ended.
            while not done.wait(0.02):
                if os.readlink(f"/proc/{pid}/ns/net") != outside:
                    seen.update(listeners(pid))

    env = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "no_proxy": "*"}
    env |= {"RAY_ADDRESS": "local", "RAY_AUTH_TOKEN": "a token for this test"}
    isolated, done = ["unshare", "--net", "--uts", "sh", "-c", ISOLATE, "sh"], threading.Event()
    try:
        with process([*isolated, *command], env) as (child, log):
            threading.Thread(target=watch, args=(child.pid,)).start()
            yield child, log, seen
    finally:
        done.set()
    assert {(str(address), port) for address, port in seen if not address.is_loopback} == set()


def ask(child):
    inside = ["nsenter", f"--net=/proc/{child.pid}/ns/net", "env", "no_proxy=*"]
    subprocess.run([*inside, sys.executable, "-c", ASK], check=True, timeout=300)


def engines(child):
    family = psutil.Process(child.pid).children(recursive=True)
    return [each for each in family if "EngineCore" in each.name()]


EVENTS = "--kv-events-config.enable_kv_cache_events=true"
MODULE = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"]
CASES = {
    "one rank": ([SCRIPTS / "serve_per_node.sh"], [EVENTS]),
    "tensor ranks": ([PROGRAMS / "cpu-backend", "serve"], ["-tp=2"]),
    "pipeline ranks": ([SCRIPTS / "serve_numactl.sh"], ["-pp=2"]),
    "replicas": (SERVE, ["-dp=2"]),
    "our own Ray": (MODULE, ["--distributed-executor-backend=ray"]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_loopback_is_listened_on(worded_model, case):
    launcher, flags = CASES[case]
    with watched([*launcher, worded_model, *flags]) as (child, log, seen):
        wait_for("Application startup complete", child, log)
        ask(child)
        output = log.read_text()
    assert {8000, 5557 if EVENTS in flags else 8000} <= {port for _, port in seen}
    assert "pass --host 0.0.0.0" in output


def test_a_headless_server_fails_with_its_engine(worded_model):
    with watched([*SERVE, worded_model, "-dp=2", "-dpl=1", "--headless"]) as (child, log, _):
        wait_for("headless mode", child, log)
        while not engines(child):
            assert child.poll() is None, log.read_text()
            time.sleep(0.2)
        engines(child)[0].kill()
        assert child.wait(120) != 0
