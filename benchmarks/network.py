"""Two hosts on this machine: network namespaces, joined by a link that can be slow or cut."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.workspace import BenchmarkError, run

LINK = "link0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    cpu: int

    def command(self, *words: object) -> list[str]:
        """That runs a program on this host, which has one core."""
        variables = [f"VLLM_HOST_IP={self.address}", f"GLOO_SOCKET_IFNAME={LINK}"]
        inside = ["ip", "netns", "exec", self.namespace, "taskset", "-c", self.cpu]
        return [str(word) for word in (*inside, "env", *variables, *words)]

    def ip(self, *words: object) -> None:
        run("ip", "-n", self.namespace, *map(str, words))


def obstacle() -> str | None:
    """Why two hosts cannot be made here."""
    if shutil.which("ip") is None or len(os.sched_getaffinity(0)) < 2:
        return "Two hosts need two CPUs and the ip command. On Debian: apt-get install iproute2."
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "Network namespaces cannot be made. Run this as root."
    return None


@contextmanager
def two_hosts(delay_ms: float = 0) -> Iterator[tuple[Host, Host]]:
    """They reach only each other. The delay is that of each direction."""
    if reason := obstacle():
        raise BenchmarkError(reason)
    cpus = sorted(os.sched_getaffinity(0))
    a, b = (Host(f"cpu-backend-{os.getpid()}-{n}", f"10.77.0.{n + 1}", cpus[n]) for n in (0, 1))
    with ExitStack() as cleanup:
        for host in (a, b):
            run("ip", "netns", "add", host.namespace)
            cleanup.callback(run, "ip", "netns", "delete", host.namespace)
        if delay_ms:
            _slow_link(a, b, delay_ms, cleanup)
        else:
            a.ip("link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", b.namespace)
        for host in (a, b):
            host.ip("address", "add", f"{host.address}/24", "dev", LINK)
            host.ip("link", "set", "lo", "up")
            host.ip("link", "set", LINK, "up", "txqueuelen", 10_000)
        yield a, b


def _slow_link(a: Host, b: Host, delay_ms: float, cleanup: ExitStack) -> None:
    """A tap device in each host, and vde's wirefilter between them."""
    if shutil.which("wirefilter") is None:
        raise BenchmarkError(
            "A delay needs vde. On Debian: apt-get install vde-switch vde-wirefilter."
        )
    hub = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/hub"
    for host, words in (
        (a, ["vde_switch", "--hub", "--tap", LINK, "--sock", hub]),
        (b, ["wirefilter", "-v", f"{hub}:tap://{LINK}", "-d", delay_ms]),
    ):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        process = cleanup.enter_context(subprocess.Popen(host.command(*words), **pipes))  # type: ignore[call-overload]
        cleanup.callback(process.terminate)
        time.sleep(1)
