"""Which memory gets huge pages, and which thread commits a page."""

import mmap

import pytest
import torch

from cpu_backend.kernels import pages
from tests.kernels.support import committed, threads

MIB = 2**20


@pytest.mark.parametrize(
    ("nodes", "page", "run", "huge"),
    [
        ([0, 0], 2 * MIB, 0, True),
        ([0, 1], 2 * MIB, 3 * MIB, False),
        ([0, 1], 2 * MIB, 15 * MIB, True),
        ([0, 0], 512 * MIB, 0, False),
        ([0, 0], 512 * MIB, 4096 * MIB, True),
    ],
)
def test_huge_pages_go_only_where_they_fit(monkeypatch, nodes, page, run, huge):
    monkeypatch.setattr(pages, "huge_page_size", lambda: page)
    with threads(nodes):
        assert pages.suits_huge_pages(run) == huge
        assert pages.fresh(100, run).data_ptr() % (page if huge else mmap.PAGESIZE) == 0


def test_claiming_commits_exactly_the_chosen_lines():
    with threads([0, 0, 1]):
        memory = pages.fresh(2 * 4 * 5 * mmap.PAGESIZE).view(2, 4, -1)
        pages.claim(memory, [1, 3])
    wanted = torch.tensor([False, True, False, True])[None, :, None].expand(2, 4, 5)
    assert torch.equal(committed(memory).view(2, 4, 5), wanted)
