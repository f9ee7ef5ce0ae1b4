"""Whether pages that processes share lie on the NUMA nodes of the one that reads them."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

_MOST_REMOTE = 0.05  # The share of a mapping that may lie elsewhere.


def page_nodes(numa_maps: Path = Path("/proc/self/numa_maps")) -> dict[int, dict[int, int]]:
    """For the address of each mapping, how many of its resident pages are on each node."""
    try:
        lines = numa_maps.read_text(errors="replace").splitlines()
    except OSError:  # A kernel without NUMA.
        return {}
    return {
        int(line.split()[0], 16): {int(n): int(c) for n, c in re.findall(r" N(\d+)=(\d+)", line)}
        for line in lines
    }


def needs_copy(pages: Mapping[int, int], local: Collection[int], spans_nodes: bool) -> bool:
    """A team on several nodes wants each page on a particular one, which no file can promise."""
    remote = sum(count for node, count in pages.items() if node not in local)
    return spans_nodes or remote > _MOST_REMOTE * sum(pages.values())
