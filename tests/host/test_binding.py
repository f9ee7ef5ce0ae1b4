"""Affinity and memory policy, on real threads."""

import ctypes
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from cpu_backend.host import mempolicy
from cpu_backend.host.binding import Binding, landed
from cpu_backend.host.detect import read_machine
from tests.host.machines import plan


@pytest.fixture
def rank():
    [planned] = plan(read_machine()).ranks
    if len(planned.cpus) < 2:
        pytest.skip("needs two cores")
    return replace(planned, cpus=planned.cpus[:2])


@pytest.fixture
def binding(rank):
    bound = Binding(rank)
    yield bound
    bound.undo()


def policy():
    return Path("/proc/thread-self/numa_maps").read_text().split()[1]


def test_pinning_covers_later_threads_and_can_be_undone(rank, binding):
    inherited = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as worker, ThreadPoolExecutor(1) as helper:
        team = [threading.get_native_id(), worker.submit(threading.get_native_id).result()]
        binding.pin(team)
        assert landed(team) == [{cpu} for cpu in rank.cpus]
        assert not binding.is_stale()

        late = helper.submit(threading.get_native_id).result()
        assert landed([late]) == [{rank.cpus[0]}]
        assert binding.is_stale()
        binding.pin(team)
        assert landed([late]) == [set(rank.helper_cpus)]

        binding.undo()
        assert landed([*team, late]) == [inherited] * 3


def test_the_kernel_shows_our_memory_policy(rank, binding):
    if not Path("/proc/self/numa_maps").exists() or policy() != "default":
        pytest.skip("needs a NUMA kernel, and no inherited policy")
    if warning := binding.restrict_memory(nodes=2):
        pytest.skip(warning)
    assert policy().startswith(f"bind:{rank.memory_nodes[0]}")
    assert not mempolicy.is_default()
    binding.undo()
    assert policy() == "default"


@pytest.mark.parametrize(
    ("code", "nodes", "warns"),
    [(errno.EPERM, 2, True), (errno.EPERM, 1, False), (errno.ENOSYS, 2, False)],
)
def test_a_forbidden_memory_policy_is_only_a_warning(binding, monkeypatch, code, nodes, warns):
    class Denying:
        def syscall(self, *_arguments):
            ctypes.set_errno(code)
            return -1

    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: Denying())
    assert ("SYS_NICE" in (binding.restrict_memory(nodes) or "")) == warns
