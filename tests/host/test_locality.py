"""When shared pages are in the wrong place."""

import ctypes
import mmap
from pathlib import Path

import pytest

from cpu_backend.host import locality


def test_pages_are_counted_by_node(tmp_path):
    (tmp_path / "numa_maps").write_text(
        "7f00 bind:1 file=/a\\040b mapped=30 mapmax=2 N0=10 N12=20 kernelpagesize_kB=4\n"
        "7f80 default\n"
    )
    assert locality.page_nodes(tmp_path / "numa_maps") == {0x7F00: {0: 10, 12: 20}, 0x7F80: {}}
    assert locality.page_nodes(tmp_path / "absent") == {}


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="a kernel without NUMA")
def test_the_kernel_reports_a_mapping_at_its_address():
    memory = mmap.mmap(-1, 8 * mmap.PAGESIZE)
    memory[: 3 * mmap.PAGESIZE] = bytes(3 * mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert sum(locality.page_nodes()[address].values()) == 3


@pytest.mark.parametrize(
    ("pages", "local", "spans", "copy"),
    [
        ({0: 100}, [0], False, False),
        ({0: 100}, [1], False, True),
        ({0: 99, 1: 1}, [0], False, False),
        ({0: 50, 1: 50}, [0], False, True),
        ({0: 50, 1: 50}, [0, 1], True, True),
        ({}, [0], False, False),
    ],
)
def test_remote_pages_are_copied(pages, local, spans, copy):
    assert locality.needs_copy(pages, local, spans) == copy
